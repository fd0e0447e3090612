//! The server that usher's `/route/` is compared with. It does the least that any `/route/` has to:
//! it parses the request, may make one signature, and writes a reply as large as a ticket.

use std::{net::SocketAddr, sync::Arc};

use aws_lc_rs::signature::Ed25519KeyPair;
use axum::{Json, Router, routing::post, serve::ListenerExt};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use ed25519_dalek::{Signer, SigningKey};
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;

/// About the length of the signed part of a real ticket.
const SIGNED_BYTES: usize = 320;

/// Returns the Ed25519 signature of a message.
type Sign = Arc<dyn Fn(&[u8]) -> [u8; 64] + Send + Sync>;

#[derive(Deserialize)]
struct RouteRequest {
    endpoint: String,
    cost: u32,
}

#[derive(Serialize)]
struct RouteReply {
    url: &'static str,
    endpoint: String,
    cost: u32,
    signature: String,
}

/// Serves until the process is killed. `signer` is `dalek` or `aws-lc`, and any other value signs
/// nothing.
pub async fn serve(address: SocketAddr, signer: &str) {
    let dalek_key = SigningKey::from_bytes(&[1; 32]);
    let aws_lc_key = Ed25519KeyPair::from_seed_unchecked(&[1; 32]).unwrap();
    let sign: Sign = match signer {
        "dalek" => Arc::new(move |message| dalek_key.sign(message).to_bytes()),
        "aws-lc" => Arc::new(move |message| aws_lc_key.sign(message).as_ref().try_into().unwrap()),
        _ => Arc::new(|_| [0; 64]),
    };
    let route = async move |Json(request): Json<RouteRequest>| {
        let mut token = "x".repeat(SIGNED_BYTES);
        let signature = sign(token.as_bytes());
        URL_SAFE_NO_PAD.encode_string(signature, &mut token);
        Json(RouteReply {
            url: "http://127.0.0.1:9001",
            endpoint: request.endpoint,
            cost: request.cost,
            signature: token,
        })
    };
    let listener = TcpListener::bind(address)
        .await
        .unwrap()
        .tap_io(|stream| stream.set_nodelay(true).unwrap());
    let router = Router::new().route("/route/", post(route));
    axum::serve(listener, router).await.unwrap();
}
