//! The few calls that usher makes to the Docker Engine API, over the daemon's Unix socket.

use std::{collections::HashMap, path::Path, time::Duration};

use reqwest::{Client, Method, RequestBuilder, Response, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    http::client::{CallError, fetch_json, read_limited, require_success, root_cause},
    provider::{LOG_TAIL_LINES, MAX_LOG_REPLY_BYTES, failure_log::end_of_log},
    text::excerpt,
};

/// The start of every URL. Its host is never looked up, since requests go to a Unix socket.
const BASE_URL: &str = "http://docker";
/// The version of the API that is used if the daemon has it. Docker 29.0 accepts none older.
const NEWEST_VERSION: ApiVersion = (1, 44);
/// The timeout of every call but an image pull, which may take much longer.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(40);
/// How long a container gets between SIGTERM and SIGKILL. Any draining comes before the stop.
const STOP_GRACE_SECONDS: u32 = 10;
/// A longer line of a pull's progress is skipped.
const MAX_PROGRESS_LINE_BYTES: usize = 64 << 10;
const MAX_PULL_ERROR_CHARS: usize = 300;

/// The major and the minor number.
type ApiVersion = (u32, u32);

/// One entry of Docker's list of containers.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Container {
    pub labels: HashMap<String, String>,
    pub state: String,
}

/// A daemon that has just answered, and the version of the API in which it is called.
pub struct DockerDaemon {
    http: Client,
    version: ApiVersion,
}

/// Makes the HTTP client for the daemon at `socket`.
pub fn socket_client(socket: &Path) -> reqwest::Result<Client> {
    Client::builder()
        .no_proxy()
        // The socket has no TLS, so the system's root certificates are not needed.
        .tls_certs_only([])
        .unix_socket(socket)
        .build()
}

impl DockerDaemon {
    /// Asks the daemon for its version. Calls without a version are deprecated, and their meaning
    /// changes with each release of Docker.
    pub async fn connect(http: &Client) -> Result<Self, CallError> {
        let pong = send(http.get(format!("{BASE_URL}/_ping"))).await?;
        let offered = pong.headers().get("api-version");
        let offered = offered.and_then(|value| parse_version(value.to_str().ok()?));
        let mut version = offered.unwrap_or(NEWEST_VERSION).min(NEWEST_VERSION);
        // A newer daemon may have dropped that version.
        if offered.is_some_and(|offered| offered > version) {
            version = version.max(oldest_version(http).await.unwrap_or_default());
        }
        let http = http.clone();
        Ok(Self { http, version })
    }

    /// Lists the containers that have this label, whether they run or not.
    pub async fn containers(&self, label: &str) -> Result<Vec<Container>, CallError> {
        let filters = url_encode(&json!({"label": [label]}).to_string());
        let path = format!("/containers/json?all=true&filters={filters}");
        fetch_json(self.request(Method::GET, &path).timeout(REQUEST_TIMEOUT)).await
    }

    /// Creates a container. It fails with 404 if the daemon does not have the image.
    pub async fn create(&self, name: &str, container: &Value) -> Result<(), CallError> {
        let path = format!("/containers/create?name={name}");
        send(self.request(Method::POST, &path).json(container)).await?;
        Ok(())
    }

    pub async fn start(&self, name: &str) -> Result<(), CallError> {
        send(self.request(Method::POST, &format!("/containers/{name}/start"))).await?;
        Ok(())
    }

    /// Stops a container, if it exists.
    pub async fn stop(&self, name: &str) -> Result<(), CallError> {
        let path = format!("/containers/{name}/stop?t={STOP_GRACE_SECONDS}");
        send_allowing_not_found(self.request(Method::POST, &path)).await
    }

    /// Removes a container and its anonymous volumes, if it exists, and even if it runs.
    pub async fn remove(&self, name: &str) -> Result<(), CallError> {
        let path = format!("/containers/{name}?force=true&v=true");
        send_allowing_not_found(self.request(Method::DELETE, &path)).await
    }

    /// Pulls an image, or says why that has failed.
    pub async fn pull(&self, image: &str) -> Result<(), String> {
        // Without a tag, Docker would pull every tag. A colon before a slash is a registry's port.
        let has_tag = image
            .rsplit('/')
            .next()
            .is_some_and(|name| name.contains(':'));
        let default_tag = if has_tag { "" } else { "&tag=latest" };
        let path = format!(
            "/images/create?fromImage={}{default_tag}",
            url_encode(image)
        );
        let pull = async {
            let response = self.request(Method::POST, &path).send().await?;
            let mut progress = require_success(response).await?;
            let mut reader = PullProgress::default();
            while let Some(chunk) = progress.chunk().await? {
                reader.read(&chunk);
            }
            Ok::<_, CallError>(reader.into_error())
        };
        match pull.await {
            Ok(None) => Ok(()),
            Ok(Some(error)) => Err(error),
            Err(error) => Err(error.to_string()),
        }
    }

    /// Returns the last lines that a container printed.
    pub async fn log_tail(&self, name: &str) -> Result<String, CallError> {
        let path = format!("/containers/{name}/logs?stdout=true&stderr=true&tail={LOG_TAIL_LINES}");
        let response = send(self.request(Method::GET, &path)).await?;
        let frames = read_limited(response, MAX_LOG_REPLY_BYTES).await?;
        Ok(end_of_log(&decode_log_frames(&frames)))
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let (major, minor) = self.version;
        self.http
            .request(method, format!("{BASE_URL}/v{major}.{minor}{path}"))
    }
}

/// Tells whether a call has failed because its container or image does not exist.
pub fn is_not_found(error: &CallError) -> bool {
    matches!(error, CallError::Refused { status, .. } if *status == StatusCode::NOT_FOUND)
}

async fn send(request: RequestBuilder) -> Result<Response, CallError> {
    match request.timeout(REQUEST_TIMEOUT).send().await {
        // The container was already in the state that the request asked for.
        Ok(response) if response.status() == StatusCode::NOT_MODIFIED => Ok(response),
        Ok(response) => require_success(response).await,
        Err(error) => Err(CallError::Unreachable(root_cause(&error))),
    }
}

async fn send_allowing_not_found(request: RequestBuilder) -> Result<(), CallError> {
    match send(request).await {
        Err(error) if !is_not_found(&error) => Err(error),
        _ => Ok(()),
    }
}

/// Returns the oldest version of the API that the daemon accepts, if it says so.
async fn oldest_version(http: &Client) -> Option<ApiVersion> {
    let request = http.get(format!("{BASE_URL}/version"));
    let versions: Value = fetch_json(request.timeout(REQUEST_TIMEOUT)).await.ok()?;
    parse_version(versions["MinAPIVersion"].as_str()?)
}

fn parse_version(text: &str) -> Option<ApiVersion> {
    let (major, minor) = text.split_once('.')?;
    Some((major.parse().ok()?, minor.parse().ok()?))
}

/// Reads the progress of a pull, which is one line of JSON for each step. The status 200 comes
/// before the first layer, so a later failure, such as a full disk, shows only in these lines.
#[derive(Default)]
struct PullProgress {
    unfinished_line: Vec<u8>,
    error: Option<String>,
}

impl PullProgress {
    fn read(&mut self, chunk: &[u8]) {
        for piece in chunk.split_inclusive(|&byte| byte == b'\n') {
            if self.unfinished_line.len() < MAX_PROGRESS_LINE_BYTES {
                self.unfinished_line.extend(piece);
            }
            if piece.ends_with(b"\n") {
                self.finish_line();
            }
        }
    }

    fn finish_line(&mut self) {
        let step: Value = serde_json::from_slice(&self.unfinished_line).unwrap_or_default();
        self.unfinished_line.clear();
        // `error` is the older of the two fields.
        let message = step["errorDetail"]["message"].as_str();
        if let Some(message) = message.or(step["error"].as_str()) {
            self.error = Some(excerpt(message, MAX_PULL_ERROR_CHARS));
        }
    }

    fn into_error(mut self) -> Option<String> {
        self.finish_line();
        self.error
    }
}

/// Returns the text in Docker's multiplexed log format. Each frame has an eight-byte header, which
/// names the stream and ends with the payload's length. The last frame may have been cut short.
fn decode_log_frames(mut frames: &[u8]) -> Vec<u8> {
    let mut text = Vec::new();
    while let Some((header, after_header)) = frames.split_first_chunk::<8>() {
        let [_stream, _, _, _, length @ ..] = *header;
        let length = (u32::from_be_bytes(length) as usize).min(after_header.len());
        let (payload, rest) = after_header.split_at(length);
        text.extend(payload);
        frames = rest;
    }
    text
}

fn url_encode(text: &str) -> String {
    url::form_urlencoded::byte_serialize(text.as_bytes()).collect()
}

#[cfg(test)]
mod tests {
    use axum::{Json, Router, routing};
    use tokio::net::UnixListener;

    use super::*;

    #[test]
    fn an_error_in_the_middle_of_a_pull_is_found_at_every_chunk_size() {
        let step = "{\"status\":\"Downloading\",\"id\":\"error\"}\r\n";
        for (last, expected) in [
            (
                "{\"errorDetail\":{\"message\":\"disk full\"}}\r\n",
                Some("disk full"),
            ),
            ("{\"error\":\"disk full\"}", Some("disk full")),
            (step, None),
        ] {
            let body = format!("{step}{last}");
            for size in 1..=body.len() {
                let mut progress = PullProgress::default();
                for chunk in body.as_bytes().chunks(size) {
                    progress.read(chunk);
                }
                assert_eq!(progress.into_error().as_deref(), expected);
            }
        }
    }

    #[tokio::test]
    async fn a_daemon_is_called_in_a_version_that_it_accepts() {
        for (oldest, newest, used) in [
            ("1.12", "1.41", "1.41"),
            ("1.24", "1.51", "1.44"),
            ("1.50", "1.60", "1.50"),
        ] {
            let folder = tempfile::tempdir().unwrap();
            let socket = folder.path().join("docker.sock");
            let pong = async move || [("api-version", newest)];
            let versions = async move || Json(json!({"MinAPIVersion": oldest}));
            let failed_pull = async || "{}\n{\"error\":\"disk full\"}\n";
            let routes = Router::new()
                .route("/_ping", routing::get(pong))
                .route("/version", routing::get(versions))
                .route(
                    &format!("/v{used}/images/create"),
                    routing::post(failed_pull),
                );
            tokio::spawn(axum::serve(UnixListener::bind(&socket).unwrap(), routes).into_future());

            let http = socket_client(&socket).unwrap();
            let daemon = DockerDaemon::connect(&http).await.unwrap();
            assert_eq!(daemon.pull("vllm").await, Err("disk full".into()));
        }
    }
}
