use super::*;

#[test]
fn a_freed_slot_goes_to_the_queue_before_a_newcomer() {
    let mut rig = Rig::new(Policy::Balanced, Some(1), &[1.0]);
    let running = rig.route(100).unwrap();
    let waiting = rig.demand("app", 100);
    let place = rig.pool.enqueue(waiting, "first").0;
    assert!(rig.pool.dispatch(rig.now).is_none());

    rig.pool.release(&rig.sidecars[0].id.clone(), running.1);
    assert_eq!(rig.route(100), None);
    assert_eq!(rig.pool.dispatch(rig.now).unwrap().0, "first");
    assert_eq!(rig.pool.withdraw(&place), None);
}

#[test]
fn overbooking_stops_at_the_queue_time_and_leaves_room_for_another_key() {
    // One slot, and 200 tokens take 5 s at the assumed speed.
    let mut rig = Rig::new(Policy::Balanced, Some(1), &[1.0]);
    let mut overbook = |key| {
        let demand = rig.demand(key, 199);
        let (place, _) = rig.pool.enqueue(demand, "");
        rig.pool.last_call(&place, true, rig.now).unwrap().map(drop)
    };
    assert_eq!(overbook("light"), Ok(()));
    assert_eq!([(); 4].map(|()| overbook("flood")), [Ok(()); 4]);
    assert!(matches!(overbook("flood"), Err(Refusal::OverFairShare(_))));
    assert_eq!([(); 2].map(|()| overbook("light")), [Ok(()); 2]);
    assert!(matches!(overbook("light"), Err(Refusal::TooLong(wait)) if wait.as_secs() == 34));
}

impl Rig {
    fn queue(
        &mut self,
        key: &str,
        body: Option<usize>,
        name: &'static str,
    ) -> (Place, Vec<&'static str>) {
        self.now += Duration::from_millis(1);
        let mut demand = self.demand(key, 10);
        if let Some(bytes) = body {
            demand.info.flow = Flow::Proxy;
            demand.info.body_bytes = bytes;
        }
        self.pool.enqueue(demand, name)
    }
}

#[test]
fn a_request_lets_a_cold_slot_go_to_wait_for_a_warm_one_but_not_for_long() {
    let mut rig = Rig::new(Policy::Balanced, Some(16), &[1.0; 2]);
    let cold = rig.sidecars[1].id.clone();
    rig.pool.drain(&cold, true);
    for _ in 0..16 {
        let demand = rig.sharing("a");
        let request = rig.place(&demand).unwrap();
        rig.start(request, 100);
    }
    rig.pass(20.0);
    rig.pool.drain(&cold, false);
    rig.pass(0.0);

    let warm = rig.sharing("a");
    assert_eq!(rig.place(&warm), None);
    rig.pool.enqueue(warm, "warm");
    rig.queue("app", Some(0), "unrelated");
    let dispatched = |rig: &mut Rig| {
        rig.pool
            .dispatch(rig.now)
            .map(|(name, assignment)| (name, index(&assignment)))
    };
    assert_eq!(
        [dispatched(&mut rig), dispatched(&mut rig)],
        [Some(("unrelated", 1)), None]
    );
    rig.pass(8.0);
    assert_eq!(dispatched(&mut rig), Some(("warm", 1)));
}

#[test]
fn a_full_queue_sheds_the_flood_and_not_the_newcomer() {
    let mut rig = Rig::new(Policy::Balanced, Some(1), &[]);
    (
        rig.pool.settings.max_waiting,
        rig.pool.settings.max_waiting_bytes,
    ) = (3, 100);
    assert_eq!(
        ["f1", "f2", "f3", "f4"]
            .map(|name| rig.queue("flood", Some(1), name).1)
            .concat(),
        ["f4"]
    );
    assert_eq!(rig.queue("light", Some(1), "light").1, ["f3"]);
    assert_eq!(rig.queue("large", Some(99), "large").1, ["f2", "large"]);
}

#[test]
fn by_default_ten_thousand_may_wait() {
    let mut rig = Rig::new(Policy::Balanced, Some(1), &[]);
    assert!((0..10_000).all(|_| rig.queue("app", Some(1024), "fits").1.is_empty()));
    assert_eq!(rig.queue("app", Some(1024), "one more").1, ["one more"]);
}

#[test]
fn tickets_that_wait_at_a_worker_starve_neither_a_light_key_nor_the_proxy() {
    let mut rig = Rig::new(Policy::Balanced, Some(1), &[1.0]);
    let ticket = |rig: &mut Rig| {
        let (place, _) = rig.queue("flood", None, "ticket");
        rig.pool.last_call(&place, true, rig.now).unwrap().map(drop)
    };
    (0..5).for_each(|_| ticket(&mut rig).unwrap());
    rig.queue("flood", Some(0), "proxied");
    assert!(rig.pool.dispatch(rig.now).is_none());
    assert!(matches!(ticket(&mut rig), Err(Refusal::OverFairShare(_))));

    rig.queue("light", Some(0), "light");
    assert_eq!(rig.pool.dispatch(rig.now).unwrap().0, "light");
}

#[test]
fn a_retry_waits_for_a_worker_that_it_has_not_tried() {
    let mut rig = Rig::new(Policy::RoundRobin, Some(1), &[1.0; 2]);
    let (busy, ticket) = rig.route(10).unwrap();
    let retry = SlotRequest {
        tried: vec![rig.sidecars[1 - busy].id.clone()],
        ..rig.demand("app", 10)
    };
    assert_eq!(rig.place(&retry), None);
    rig.pool.enqueue(retry, "retry");
    rig.pool.release(&rig.sidecars[busy].id.clone(), ticket);
    assert_eq!(index(&rig.pool.dispatch(rig.now).unwrap().1), busy);
}
