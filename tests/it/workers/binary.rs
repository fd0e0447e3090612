//! Tests of the gateway's own executable as a download, and of the command that joins with it.

use sha2::{Digest, Sha256};

use crate::support::*;

#[tokio::test]
async fn the_executable_is_served_for_a_join_token_with_the_hash_that_the_command_checks() {
    let public_url = "public_url = 'https://llm.example.com/usher'";
    let gateway = Gateway::start_at(unique_address(), public_url, "").await;
    let download = || HTTP.get(format!("{}/workers/binary", gateway.url));
    assert_refused(download(), 401, "join token").await;
    assert_refused(download().bearer_auth(API_KEY), 401, "join token").await;

    let reply = download().bearer_auth(JOIN_TOKEN).send().await.unwrap();
    let announced = reply.headers()["x-usher-sha256"]
        .to_str()
        .unwrap()
        .to_owned();
    let served = reply.bytes().await.unwrap();
    assert!(served == std::fs::read(env!("CARGO_BIN_EXE_usher")).unwrap());
    let hash = Sha256::digest(&served);
    let hex: String = hash.iter().map(|byte| format!("{byte:02x}")).collect();
    assert_eq!(announced, hex);

    let status = gateway.endpoint_status().await;
    let command = status["join_command"].as_str().unwrap();
    assert!(command.contains(&hex), "{command}");
    assert!(command.contains("https://llm.example.com/usher/workers/binary"));
    gateway.process.wait_for_output(command).await;
    assert!(!gateway.process.output().contains(JOIN_TOKEN));
}
