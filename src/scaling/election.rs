//! Which gateways are alive, and when the one that scales may be replaced.
//!
//! Each judges by how long a counter has stood still on its own steady clock, so their clocks need not agree.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

/// A leader acts for this long after it has sent a renewal. Others wait longer after they have seen one.
pub const TENURE: Duration = Duration::from_secs(6);
const TAKEOVER: Duration = Duration::from_secs(8);
const SILENT_AFTER: Duration = Duration::from_secs(5);
const FORGET_AFTER: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Lease {
    /// Empty if nobody holds it.
    pub holder: String,
    pub epoch: i64,
    pub beat: i64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pulse {
    /// It has been seen only once, so it may be long dead.
    Unknown,
    Alive,
    Silent,
    Gone,
}

#[derive(Debug, Default)]
pub struct Election {
    lease: Option<(Lease, Instant)>,
    /// Each gateway's last beat, since when it has stood, and whether it has ever moved.
    beats: HashMap<Arc<str>, (i64, Instant, bool)>,
}

impl Election {
    /// `now` must be from after the lease was read. A lease in one's own name at the start is that of a dead process.
    pub fn may_take(&mut self, lease: &Lease, own_id: &str, now: Instant) -> bool {
        let was_own = self.lease.is_none() && lease.holder == own_id;
        let since = self
            .lease
            .take()
            .filter(|(seen, _)| seen == lease)
            .map_or(now, |(_, since)| since);
        self.lease = Some((lease.clone(), since));
        lease.holder.is_empty() || was_own || now - since >= TAKEOVER
    }

    /// Takes in every gateway's beat, and judges them in the same order.
    pub fn pulses<'a>(
        &mut self,
        beats: impl Iterator<Item = (&'a Arc<str>, i64)>,
        now: Instant,
    ) -> Vec<Pulse> {
        let earlier = std::mem::take(&mut self.beats);
        let judge = |(gateway, beat): (&Arc<str>, i64)| {
            let (since, has_moved) = match earlier.get(gateway) {
                Some(&(last, since, has_moved)) if last == beat => (since, has_moved),
                known => (now, known.is_some()),
            };
            self.beats.insert(gateway.clone(), (beat, since, has_moved));
            match now - since {
                still if still >= FORGET_AFTER => Pulse::Gone,
                still if still >= SILENT_AFTER => Pulse::Silent,
                _ if has_moved => Pulse::Alive,
                _ => Pulse::Unknown,
            }
        };
        beats.map(judge).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    #[test]
    fn a_gateway_is_alive_only_while_its_beat_moves() {
        let (mut election, start, id) = (Election::default(), Instant::now(), Arc::from("a"));
        let pulses = [(0, 7), (1, 8), (5, 8), (6, 8), (61, 8), (62, 9)].map(|(second, beat)| {
            election.pulses(
                [(&id, beat)].into_iter(),
                start + Duration::from_secs(second),
            )[0]
        });
        assert_eq!(
            pulses,
            [
                Pulse::Unknown,
                Pulse::Alive,
                Pulse::Alive,
                Pulse::Silent,
                Pulse::Gone,
                Pulse::Alive
            ]
        );
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn two_gateways_never_act_at_once_however_they_pause(
            turns in prop::collection::vec((0..3usize, 0..5000u64, 0..4000u64), 0..80),
        ) {
            let (mut lease, mut now) = (Lease { holder: String::new(), epoch: 0, beat: 0 }, Instant::now());
            let mut gateways: [(Election, Option<(i64, Instant)>); 3] = Default::default();
            for (index, pause, latency) in turns {
                let (sent, id) = (now + Duration::from_millis(pause), index.to_string());
                now = sent + Duration::from_millis(latency);
                let (election, tenure) = &mut gateways[index];
                if tenure.take().is_some_and(|(epoch, _)| epoch == lease.epoch) {
                    lease.beat += 1;
                    *tenure = Some((lease.epoch, sent + TENURE));
                } else if election.may_take(&lease, &id, now) {
                    lease = Lease { holder: id, epoch: lease.epoch + 1, ..lease };
                    *tenure = Some((lease.epoch, now + TENURE));
                }
                prop_assert!(gateways.iter().filter(|(_, tenure)| tenure.is_some_and(|(_, end)| now < end)).count() <= 1);
            }
        }
    }
}
