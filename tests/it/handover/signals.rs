//! The signals that are meant for a gateway end no other usher process, as after `pkill -HUP usher`.

use super::*;

const STRAY_SIGNALS: [Signal; 3] = [Signal::SIGHUP, Signal::SIGUSR1, Signal::SIGUSR2];

#[tokio::test]
async fn no_sidecar_tether_engine_or_load_test_ends_on_a_signal_for_the_gateway() {
    let service = Service::start(&group_toml("127.0.0.1:{port}", MANY_SLOTS)).await;
    service.wait_for_ready(1).await;
    let mut load = Process::start(&format!(
        "load {} --concurrency 1 --duration 1h",
        service.load_flags()
    ));
    service.wait_for_workers("in_flight", &[1]).await;
    // The sidecar, its tether and the engine all have the engine's command among their arguments.
    let launched = service.processes_with("engine");
    assert_eq!(launched.len(), 3);

    let stream = service.stream_request(10).send().await.unwrap();
    for signal in STRAY_SIGNALS {
        load.signal(signal);
        for pid in &launched {
            kill(*pid, signal).unwrap();
        }
    }
    service.signal(Signal::SIGUSR1);
    assert_whole(&read_stream(stream).await, 10);
    assert_eq!(service.processes_with("engine"), launched);
    assert_eq!(processes_in(load.folder.path()), [load.pid()]);
    load.kill();
}
