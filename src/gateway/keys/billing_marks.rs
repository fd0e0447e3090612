//! Makes sure that a finished request is billed once, however often a sidecar reports it.
//!
//! A sidecar repeats a finished request until a gateway acknowledges it. If the acknowledgement is
//! lost, the repeat may reach a gateway that has forgotten the worker, has restarted, or has handed
//! over to another process.
//!
//! A sidecar numbers its finished requests in order, so one number says which have been billed: the
//! *mark*. Marks outlive a worker's place in the pool, are saved with the usage, and pass to a
//! successor. For example, a gateway bills requests 1 to 7, saves, and is killed before the sidecar
//! hears of it. The restarted gateway gets 1 to 9, finds the mark 7, and bills 8 and 9.
//!
//! A request's *issuer* is the gateway that issued its ticket, and is the one that bills it. Several
//! gateways may share a sidecar, so there is a mark for each pair of a sidecar and an issuer.

use std::sync::Arc;

use hashlink::LinkedHashMap;

use crate::protocol::{
    control::FinishedRequest,
    usage::{BillingMark, MarkKey},
};

/// The most marks that are kept in memory. Beyond that, the sidecar that has been silent for the
/// longest is forgotten.
pub const MAX_MARKS: usize = 100_000;

/// One gateway's marks.
#[derive(Default)]
pub struct BillingMarks {
    /// The marks, with the one that was used last at the back.
    marks: LinkedHashMap<MarkKey, Mark>,
    /// Whether a successor has taken over the billing, so that no mark may move.
    pub is_frozen: bool,
}

#[derive(Default)]
struct Mark {
    last_number: u64,
    /// Whether something has been billed since the mark was last taken for a save.
    is_unsaved: bool,
}

impl BillingMarks {
    /// Returns those of `requests` that the gateway `key.issuer` has yet to bill, and counts them as
    /// billed. Also returns the mark, up to which the sidecar need not repeat requests.
    pub fn claim<'a>(
        &mut self,
        key: MarkKey,
        requests: &'a [FinishedRequest],
    ) -> (Vec<&'a FinishedRequest>, u64) {
        let issuer: Arc<str> = key.issuer.clone();
        let is_frozen = self.is_frozen;
        let mark = self.entry(key);
        let mut unbilled = Vec::new();
        for request in requests {
            if is_frozen || request.number <= mark.last_number {
                continue;
            }
            mark.last_number = request.number;
            if request.issuer == issuer {
                mark.is_unsaved = true;
                unbilled.push(request);
            }
        }
        (unbilled, mark.last_number)
    }

    /// Raises the marks to those given, which this process does not have to save.
    pub fn merge_saved(&mut self, marks: Vec<BillingMark>) {
        self.merge(marks, false);
    }

    /// Raises the marks to those given, and includes them in the next save.
    pub fn merge_unsaved(&mut self, marks: Vec<BillingMark>) {
        self.merge(marks, true);
    }

    fn merge(&mut self, marks: Vec<BillingMark>, is_unsaved: bool) {
        for BillingMark { key, last_number } in marks {
            let mark = self.entry(key);
            mark.last_number = mark.last_number.max(last_number);
            mark.is_unsaved |= is_unsaved;
        }
    }

    /// Lists all marks, the least recently used first.
    pub fn all(&self) -> Vec<BillingMark> {
        let marks = self.marks.iter();
        marks.map(|(key, mark)| mark.with_key(key)).collect()
    }

    /// Returns the marks that have to be saved.
    pub fn take_unsaved(&mut self) -> Vec<BillingMark> {
        let mut unsaved = Vec::new();
        for (key, mark) in &mut self.marks {
            if std::mem::take(&mut mark.is_unsaved) {
                unsaved.push(mark.with_key(key));
            }
        }
        unsaved
    }

    fn entry(&mut self, key: MarkKey) -> &mut Mark {
        if self.marks.len() >= MAX_MARKS && !self.marks.contains_key(&key) {
            self.marks.pop_front();
        }
        // This moves an existing entry to the back.
        self.marks.entry(key).or_insert_with(Mark::default)
    }
}

impl Mark {
    fn with_key(&self, key: &MarkKey) -> BillingMark {
        BillingMark {
            key: key.clone(),
            last_number: self.last_number,
        }
    }
}
