//! What an account has at its cloud: the machines of the latest list, and those that the list may
//! not show yet.
//!
//! A cloud's list lags behind its orders. If a launch (the order for one worker) were taken for gone
//! while its machine is still to appear, its share of the budget would be spent twice. So such a
//! launch is *awaited*, and counts as running until a list shows it or the lag has passed.
//!
//! For example, with a lag of 60 s, the reply to an order is lost at 0 s. A list at 10 s lacks the
//! machine, which proves nothing. Only a list that was asked for after 60 s shows that none was made.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use super::api::RentedMachine;
use crate::{protocol::ids::LaunchId, provider::LaunchList, scaling::ListedState};

/// How long the id of a machine that no list has shown is kept, so that it can still be removed.
const UNLISTED_ID_LIFE: Duration = Duration::from_secs(24 * 3600);

#[derive(Default)]
pub(super) struct Inventory {
    /// The machines of the latest list. Names are not unique, so a launch may have several.
    listed: HashMap<LaunchId, Vec<RentedMachine>>,
    /// When the latest list was asked for.
    listed_at: Option<Instant>,
    awaited: HashMap<LaunchId, AwaitedMachine>,
    /// The machines that were removed before a list had shown them, each with the end of its lag.
    /// Until then, a list that has one is only out of date.
    removed_early: HashMap<String, Instant>,
}

struct AwaitedMachine {
    /// The machine, or `None` if it is in doubt whether one was made.
    machine: Option<RentedMachine>,
    /// From when on a list has to show the machine.
    until: Instant,
}

impl Inventory {
    /// Notes that a launch has, or may have, a machine that lists need not show before `until`.
    pub fn await_machine(&mut self, id: &LaunchId, machine: Option<RentedMachine>, until: Instant) {
        let known = self.awaited.remove(id).and_then(|earlier| earlier.machine);
        let machine = machine.or(known);
        self.awaited
            .insert(id.clone(), AwaitedMachine { machine, until });
    }

    /// Takes in a whole list that was asked for at `asked_at`.
    pub fn record_list(&mut self, machines: Vec<(LaunchId, RentedMachine)>, asked_at: Instant) {
        self.removed_early.retain(|_, until| asked_at < *until);
        self.listed.clear();
        for (id, machine) in machines {
            if self.removed_early.contains_key(&machine.id) {
                continue;
            }
            // A machine can be on two pages if the list changes between them.
            let of_launch = self.listed.entry(id).or_default();
            if of_launch.iter().all(|other| other.id != machine.id) {
                of_launch.push(machine);
            }
        }
        self.listed_at = Some(asked_at);
        self.awaited.retain(|id, awaited| {
            let kept_until = match awaited.machine {
                Some(_) => awaited.until + UNLISTED_ID_LIFE,
                None => awaited.until,
            };
            !self.listed.contains_key(id) && asked_at < kept_until
        });
    }

    /// Notes that the cloud has removed a launch's known machines. Those of the latest list stay
    /// until a list confirms that, and so does any doubt.
    pub fn record_removal(&mut self, id: &LaunchId) {
        if !self.is_in_doubt(id)
            && let Some(awaited) = self.awaited.remove(id)
            && let Some(machine) = awaited.machine
        {
            self.removed_early.insert(machine.id, awaited.until);
        }
    }

    pub fn has_list_since(&self, time: Instant) -> bool {
        self.listed_at.is_some_and(|at| at >= time)
    }

    /// Tells whether a launch may have a machine whose id is not known yet.
    pub fn is_in_doubt(&self, id: &LaunchId) -> bool {
        let awaited = self.awaited.get(id);
        awaited.is_some_and(|awaited| awaited.machine.is_none())
    }

    pub fn machines_of(&self, id: &LaunchId) -> &[RentedMachine] {
        match (self.listed.get(id), self.awaited.get(id)) {
            (Some(listed), _) => listed,
            (None, Some(awaited)) => awaited.machine.as_slice(),
            (None, None) => &[],
        }
    }

    /// Returns the dollars per hour of all of a launch's machines, if the cloud has named them.
    pub fn price_of(&self, id: &LaunchId) -> Option<f64> {
        let machines = self.machines_of(id).iter();
        let total: f64 = machines.map(|machine| machine.price).sum::<Option<_>>()?;
        (total > 0.0).then_some(total)
    }

    /// Returns the launches that have a machine or may yet get one.
    pub fn launches(&self) -> LaunchList {
        let mut launches = LaunchList::new();
        for (id, awaited) in &self.awaited {
            if !self.has_list_since(awaited.until) {
                launches.insert(id.clone(), ListedState::Running);
            }
        }
        for (id, machines) in &self.listed {
            let state = match &machines[..] {
                [machine] => machine.state.clone(),
                _ => ListedState::Failed("the cloud has several machines with its name".into()),
            };
            launches.insert(id.clone(), state);
        }
        launches
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LAG: Duration = Duration::from_secs(60);

    fn machine(id: &str) -> RentedMachine {
        RentedMachine {
            id: id.into(),
            state: ListedState::Running,
            price: Some(0.25),
            host: String::new(),
        }
    }

    fn awaiting(machine: Option<RentedMachine>) -> (Inventory, LaunchId, Instant) {
        let now = Instant::now();
        let id = LaunchId::new("gpu", 1, 1);
        let mut inventory = Inventory::default();
        inventory.await_machine(&id, machine, now + LAG);
        (inventory, id, now)
    }

    #[test]
    fn a_lost_order_counts_until_a_list_after_the_lag_lacks_it() {
        let (mut inventory, id, now) = awaiting(None);
        inventory.record_list(Vec::new(), now + LAG / 2);
        inventory.record_removal(&id);
        assert!(inventory.is_in_doubt(&id) && inventory.launches().contains_key(&id));
        assert_eq!(inventory.price_of(&id), None);
        inventory.record_list(Vec::new(), now + LAG);
        assert!(!inventory.is_in_doubt(&id) && inventory.launches().is_empty());
    }

    #[test]
    fn a_list_settles_a_lost_order_with_every_machine_of_its_name() {
        let (mut inventory, id, now) = awaiting(None);
        let listed = ["1", "2", "2"].map(|name| (id.clone(), machine(name)));
        inventory.record_list(listed.into(), now);
        assert!(!inventory.is_in_doubt(&id));
        assert_eq!(inventory.machines_of(&id).len(), 2);
        assert_eq!(inventory.price_of(&id), Some(0.5));
    }

    #[test]
    fn a_machine_that_no_list_shows_can_still_be_removed() {
        let (mut inventory, id, now) = awaiting(Some(machine("1")));
        inventory.record_list(Vec::new(), now + LAG);
        assert!(inventory.launches().is_empty());
        assert_eq!(inventory.machines_of(&id), [machine("1")]);
    }

    #[test]
    fn a_removed_machine_returns_only_if_it_is_listed_after_the_lag() {
        let (mut inventory, id, now) = awaiting(Some(machine("1")));
        inventory.record_removal(&id);
        inventory.record_list(vec![(id.clone(), machine("1"))], now);
        assert!(inventory.launches().is_empty());
        inventory.record_list(vec![(id.clone(), machine("1"))], now + LAG);
        assert!(inventory.launches().contains_key(&id));
    }
}
