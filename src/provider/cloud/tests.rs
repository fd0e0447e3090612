//! Tests of how the clouds' replies are read, and of the container that a rented machine gets.

use serde_json::json;

use super::{
    api::{CloudApi, CreateOutcome, WantedMachine},
    call::CloudReply,
    runpod::RunpodApi,
    vast::VastApi,
};
use crate::{config::RentalSettings, scaling::ListedState};

pub fn wanted() -> WantedMachine {
    WantedMachine {
        rental: RentalSettings {
            gpu: "RTX 4090".into(),
            ..RentalSettings::default()
        },
        gpu_count: 2,
    }
}

#[test]
fn only_a_clear_refusal_shows_that_an_order_made_nothing() {
    use CreateOutcome::{Created, LeftBehind, OfferGone, Rejected, Unknown};
    let id = || "7".to_owned();
    let vast = |status, body| VastApi.read_create_reply(&CloudReply::of(status, &body));
    let made = vast(200, json!({"success": true, "new_contract": 7}));
    assert_eq!(
        made,
        Created {
            id: id(),
            price: None
        }
    );
    let stopped = vast(400, json!({"success": false, "new_contract": 7}));
    assert_eq!(stopped, LeftBehind { id: id() });
    assert_eq!(
        vast(404, json!({"msg": "error 404/3603: no_such_ask"})),
        OfferGone
    );
    assert_eq!(vast(404, json!({"error": "auth_error"})), Rejected);
    assert_eq!(vast(500, json!({"success": false})), Unknown);
    assert_eq!(vast(200, json!("<html>")), Unknown);

    let runpod = |status, body| RunpodApi.read_create_reply(&CloudReply::of(status, &body));
    let made = runpod(201, json!({"id": "7", "cost": 0.340_000_003_5}));
    assert_eq!(
        made,
        Created {
            id: id(),
            price: Some(0.34)
        }
    );
    assert_eq!(runpod(400, json!({"detail": "no capacity"})), OfferGone);
    assert_eq!(runpod(402, json!({})), Rejected);
    for status in [201, 408, 502] {
        assert_eq!(runpod(status, json!({})), Unknown);
    }
}

#[test]
fn a_404_for_a_wrong_key_does_not_show_that_a_machine_is_gone() {
    let is_gone = |status, body| CloudReply::of(status, &body).shows_machine_gone();
    assert!(is_gone(404, json!({"error": "not_found"})));
    assert!(is_gone(200, json!({"success": true})));
    assert!(!is_gone(404, json!({"error": "auth_error"})));
    assert!(!is_gone(200, json!({"success": false})));
}

#[test]
fn a_page_is_read_whole_or_not_at_all() {
    let states = |api: &dyn CloudApi, body| {
        let page = api.read_page(&CloudReply::of(200, &body))?;
        let states = page.machines.into_iter().map(|(_, machine)| machine.state);
        Some((states.collect::<Vec<_>>(), page.next))
    };
    let expected = Some((
        vec![ListedState::Running, ListedState::Exited],
        Some("2".into()),
    ));
    let instances = json!([
        {"id": 1, "label": "a-1", "actual_status": "a new state"},
        {"id": 2, "label": "a-2", "actual_status": "exited"},
        {"id": 3, "label": null},
        {"id": 4, "label": "somebody's notebook"},
    ]);
    let page = json!({"instances": instances, "next_token": "2"});
    assert_eq!(states(&VastApi, page), expected);
    assert_eq!(states(&VastApi, json!({"success": false})), None);

    let pods = json!([
        {"id": "1", "name": "a-1", "status": "A_NEW_STATE"},
        {"id": "2", "name": "a-2", "status": "EXITED"},
        {"id": "3", "name": "a-3", "status": "TERMINATED"},
    ]);
    let page = json!({"pods": pods, "pagination": {"hasNextPage": true, "nextCursor": "2"}});
    assert_eq!(states(&RunpodApi, page), expected);
    let page = json!({"pods": [], "pagination": {"hasNextPage": true}});
    assert_eq!(states(&RunpodApi, page), None);
}
