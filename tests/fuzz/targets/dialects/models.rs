//! Checks how an engine's list of models is read.

use std::{
    pin::pin,
    task::{Context, Poll, Waker},
};

use usher_fuzz::{
    dialect::detect::{Queryable, list_models},
    protocol::models::{MAX_MODEL_NAME, ModelList},
};

/// Checks that every listed model can be found and shown, and that the list survives a report.
pub fn check(engine: &impl Queryable) {
    let listing = pin!(list_models(engine));
    let Poll::Ready(Some(list)) = listing.poll(&mut Context::from_waker(Waker::noop())) else {
        return;
    };
    for model in list.iter() {
        assert_eq!(list.find(&model.name), Some(model));
        assert_ne!(model.base.as_ref(), Some(&model.name));
        assert_ne!(model.max_model_len, Some(0));
        for name in model.base.iter().chain([&model.name]) {
            assert!((1..=MAX_MODEL_NAME).contains(&name.len()));
            assert!(!name.contains(char::is_control));
        }
    }

    // If the gateway came to another digest, the sidecar would put the list into every report.
    let reported: ModelList = serde_json::from_slice(&serde_json::to_vec(&list).unwrap()).unwrap();
    assert_eq!(reported.digest(), list.digest());
    assert!(reported.iter().eq(list.iter()));
}
