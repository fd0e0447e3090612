//! Divides one engine's slots between the gateway processes of a handover.
//!
//! An engine without a sidecar is held to its slots by the gateway alone. After a handover, the old
//! process still has requests on it, and may start more from its queue. So the new process *lends*
//! slots, and the old one *borrows* them, in rounds that never overlap:
//!
//! 1. The borrower gives up the slots that it has no request for, and says how many it wants.
//! 2. The lender sets that many aside, and grants as many of them as nobody else is using.
//!
//! For example, an engine has 4 slots. The old process runs 1 request and the new one runs 3. A
//! request from the old queue makes the old process want 2. It is granted 1, and the new process
//! may now run only 2. When one of its 3 requests ends, the next round grants 2. Older requests
//! thus come first, and the engine never has more than 4.

use crate::protocol::control::Report;

/// The part of an engine's slots that this process may use.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SlotShare {
    /// All slots but this many, which are set aside for borrowers.
    AllBut(u32),
    /// This many borrowed slots.
    Borrowed(u32),
}

impl SlotShare {
    pub const ALL: Self = Self::AllBut(0);

    /// Returns how many requests this process may run on an engine with `slots`.
    pub fn of(self, slots: u32) -> u32 {
        match self {
            Self::AllBut(set_aside) => slots.saturating_sub(set_aside),
            Self::Borrowed(granted) => slots.min(granted),
        }
    }

    /// Adapts a report to the share, so that requests wait in the pool's queue, where they can take
    /// any worker's next slot, and not in the driver's.
    pub fn apply_to(self, report: &mut Report) {
        match self {
            Self::AllBut(set_aside) => {
                let slots = report
                    .engine
                    .as_mut()
                    .and_then(|engine| engine.slots.as_mut());
                let has_known_slots = slots.is_some();
                // A pool gives every worker one slot at least, so it is told if that one is lent too.
                // What is set aside beyond the hidden slots counts as someone else's requests.
                let hidden = slots.map_or(0, |slots| {
                    let hidden = set_aside.min(slots.saturating_sub(1));
                    *slots -= hidden;
                    hidden
                });
                report.foreign = report.foreign.max(set_aside) - hidden;
                report.is_fully_lent = has_known_slots && set_aside > hidden;
            }
            // A borrower asks for a slot by sending its driver a request, so it has to see them all.
            Self::Borrowed(_) => report.foreign = 0,
        }
    }
}

/// One borrower's claim on one engine, as the lender knows it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Loan {
    /// The borrower's open requests, running or waiting.
    pub wanted: u32,
    /// The most requests that the borrower may be running.
    pub granted: u32,
}

impl Loan {
    /// Answers a borrower that now wants `wanted` slots. `available` is the number of slots that
    /// neither the lender runs requests on nor another borrower has been granted. A grant is never
    /// taken back while it is wanted, since a request may be running on it.
    pub fn renewed(self, wanted: u32, available: u32) -> Self {
        Self {
            wanted,
            granted: wanted.min(available.max(self.granted)),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    const SLOTS: u32 = 4;

    #[derive(Default)]
    struct Borrower {
        running: u32,
        waiting: u32,
        may_run: u32,
        /// The message that is on its way to the lender, and the one on its way back.
        asked: Option<u32>,
        answer: Option<u32>,
        loan: Loan,
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn an_engine_is_never_above_its_slots_however_messages_are_delayed(
            steps in prop::collection::vec((0..2usize, 0..7u8), 0..400),
        ) {
            let mut borrowers: [Borrower; 2] = Default::default();
            let mut lender_running = 0;
            for (index, step) in steps {
                let other = borrowers[1 - index].loan;
                let one = &mut borrowers[index];
                let share = SlotShare::AllBut(one.loan.wanted + other.wanted);
                match step {
                    0 if lender_running < share.of(SLOTS) => lender_running += 1,
                    1 if lender_running > 0 => lender_running -= 1,
                    2 if one.waiting < 3 => one.waiting += 1,
                    3 if one.running > 0 => one.running -= 1,
                    4 if one.asked.is_none() && one.answer.is_none() => {
                        one.may_run = one.may_run.min(one.running + one.waiting);
                        one.asked = Some(one.running + one.waiting);
                    }
                    5 => if let Some(wanted) = one.asked.take() {
                        let available = SLOTS.saturating_sub(lender_running + other.granted);
                        one.loan = one.loan.renewed(wanted, available);
                        one.answer = Some(one.loan.granted);
                    },
                    6 => one.may_run = one.answer.take().unwrap_or(one.may_run),
                    _ => {}
                }
                while one.waiting > 0 && one.running < SlotShare::Borrowed(one.may_run).of(SLOTS) {
                    one.waiting -= 1;
                    one.running += 1;
                }
                let borrowed: u32 = borrowers.iter().map(|one| one.running).sum();
                prop_assert!(lender_running + borrowed <= SLOTS);
            }
        }
    }

    #[test]
    fn a_borrower_gets_the_next_slot_that_the_lender_frees() {
        let loan = Loan {
            wanted: 1,
            granted: 1,
        }
        .renewed(2, SLOTS - 3);
        assert_eq!(loan.granted, 1);
        assert_eq!(SlotShare::AllBut(loan.wanted).of(SLOTS), 2);
        assert_eq!(loan.renewed(2, SLOTS - 2).granted, 2);
    }
}
