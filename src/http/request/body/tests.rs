//! Tests of how bodies count against the memory for bodies.

use std::{io::Cursor, pin::Pin};

use async_compression::tokio::bufread::GzipEncoder;
use futures_util::{FutureExt, stream};
use http::{HeaderMap, HeaderValue, header::CONTENT_ENCODING};
use tokio_util::io::ReaderStream;

use super::*;
use crate::{
    config::least_body_memory,
    http::{activity::ListenerState, request::decompress},
    json::Object,
};

const KIB: usize = 1 << 10;
const MAX_BODY: usize = 1 << 20;

/// A listener with the least memory that bodies of [`MAX_BODY`] allow.
struct TestListener(Arc<ListenerState>);

type Upload = Pin<Box<dyn Future<Output = Result<Bytes, ApiError>>>>;

impl TestListener {
    fn new() -> Self {
        let state = Arc::new(ListenerState::default());
        state.body_memory.set_limit(least_body_memory(MAX_BODY));
        Self(state)
    }

    fn reader(&self, principal: Principal) -> BodyReader {
        let connection = Activity::new(self.0.clone());
        BodyReader::new(Some(connection), principal)
    }

    async fn read(&self, principal: Principal, body: Body) -> Result<Bytes, ApiError> {
        self.reader(principal).read(body, MAX_BODY).await
    }

    /// Starts uploads that send `size` bytes and never end, until one is refused.
    fn stall_uploads(&self, principal: &Principal, size: usize) -> Vec<Upload> {
        let stall_one = || {
            let mut reader = self.reader(principal.clone());
            let chunks = stream::iter([Ok::<_, ApiError>(vec![0; size])]);
            let body = Body::from_stream(chunks.chain(stream::pending()));
            let mut upload: Upload = Box::pin(async move { reader.read(body, MAX_BODY).await });
            (&mut upload).now_or_never().is_none().then_some(upload)
        };
        std::iter::from_fn(stall_one).collect()
    }

    fn in_use(&self) -> usize {
        self.0.body_memory.in_use()
    }
}

fn key(name: &str) -> Principal {
    Principal::Key(name.into())
}

/// Returns a body of undeclared length, which arrives in pieces.
fn chunked(bytes: Vec<u8>) -> Body {
    Body::from_stream(ReaderStream::new(Cursor::new(bytes)))
}

#[tokio::test(start_paused = true)]
async fn a_keys_unfinished_uploads_hold_only_its_share_and_only_for_a_while() {
    // Many small bodies count like a few large ones.
    for size in [MAX_BODY, KIB] {
        let listener = TestListener::new();
        let uploads = listener.stall_uploads(&key("greedy"), size);
        assert!(listener.in_use() <= least_body_memory(MAX_BODY) / 2);

        let large = || chunked(vec![0; MAX_BODY]);
        let refusal = listener.read(key("greedy"), large()).await.unwrap_err();
        assert_eq!(refusal.cause, Cause::WorkerBusy);
        assert!(refusal.message.contains("key `greedy`"));
        assert!(refusal.message.contains("limits.body_memory"));
        assert!(listener.read(key("other"), large()).await.is_ok());

        for upload in uploads {
            assert_eq!(upload.await.unwrap_err().cause, Cause::RequestTimeout);
        }
        assert_eq!(listener.in_use(), 0);
    }
}

#[tokio::test]
async fn a_body_counts_until_its_last_slice_is_dropped() {
    let listener = TestListener::new();
    let body = listener.read(key("app"), vec![0; 100 * KIB].into()).await;
    let slice = body.unwrap().slice(..1);
    assert_eq!(listener.in_use(), 100 * KIB + USUAL_FIELDS_BYTES);
    drop(slice);
    assert_eq!(listener.in_use(), 0);
}

#[tokio::test]
async fn unknown_principals_lock_out_neither_keys_nor_each_others_short_calls() {
    let listener = TestListener::new();
    let _large = listener.stall_uploads(&Principal::Unknown, 100 * KIB);
    let in_pieces = || chunked(vec![0; 60 * KIB]);
    assert!(listener.read(Principal::Unknown, in_pieces()).await.is_ok());

    let _small = listener.stall_uploads(&Principal::Unknown, KIB);
    assert!(
        listener
            .read(Principal::Unknown, in_pieces())
            .await
            .is_err()
    );
    assert!(listener.read(Principal::Unknown, "{}".into()).await.is_ok());
    let largest = chunked(vec![0; MAX_BODY]);
    assert!(listener.read(key("app"), largest).await.is_ok());
}

#[tokio::test]
async fn a_body_moves_to_the_share_of_the_key_that_it_shows() {
    let listener = TestListener::new();
    let json = format!(r#"{{"prompt":"{}"}}"#, "x".repeat(MAX_BODY - 13));
    let mut kept = Vec::new();
    // Unknown principals have room for one of these bodies, and a key for two.
    for fits in [true, false] {
        if !fits {
            kept.push(
                listener
                    .read(key("app"), json.clone().into())
                    .await
                    .unwrap(),
            );
        }
        let mut reader = listener.reader(Principal::Unknown);
        let body = reader.read(chunked(json.clone().into()), MAX_BODY).await;
        let body = body.unwrap();
        let parsed = Object::parse(body.clone()).unwrap();
        assert_eq!(
            reader.keep_for(&"app".into(), parsed.names(), 1).is_ok(),
            fits
        );
        kept.push(body);
    }
}

#[tokio::test]
async fn the_parsed_fields_of_a_body_count_too() {
    let listener = TestListener::new();
    let json = format!(r#"{{{}"":0}}"#, r#""":0,"#.repeat(999));
    let mut reader = listener.reader(key("app"));
    let parsed = Object::parse(reader.read(json.into(), MAX_BODY).await.unwrap()).unwrap();
    reader.keep_for(&"app".into(), parsed.names(), 1).unwrap();
    assert!(listener.in_use() > 1000 * size_of::<(String, Bytes)>());
}

#[tokio::test]
async fn copies_of_a_body_count_but_never_shut_out_the_largest_one() {
    for (size, least_counted) in [(100 * KIB, 300 * KIB), (MAX_BODY, 2 * MAX_BODY)] {
        let listener = TestListener::new();
        let json = format!("{{{}}}", " ".repeat(size - 2));
        let mut reader = listener.reader(key("app"));
        let parsed = Object::parse(reader.read(json.into(), MAX_BODY).await.unwrap()).unwrap();
        reader.keep_for(&"app".into(), parsed.names(), 3).unwrap();
        assert!(listener.in_use() >= least_counted);
    }
}

#[tokio::test]
async fn a_compressed_body_counts_as_what_it_becomes() {
    let listener = TestListener::new();
    let headers = HeaderMap::from_iter([(CONTENT_ENCODING, HeaderValue::from_static("gzip"))]);
    let compressed = ReaderStream::new(GzipEncoder::new(Cursor::new(vec![b' '; MAX_BODY])));
    let mut reader = listener.reader(key("app"));
    let decoded = decompress(
        &mut reader,
        &headers,
        Body::from_stream(compressed),
        MAX_BODY,
    )
    .await;
    let body = reader.read(decoded.unwrap(), MAX_BODY).await.unwrap();
    assert_eq!(body.len(), MAX_BODY);
    assert_eq!(listener.in_use(), MAX_BODY + USUAL_FIELDS_BYTES);
}
