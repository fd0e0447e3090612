//! Decompresses the body of a request that has a `Content-Encoding`.

use std::io::Cursor;

use async_compression::{
    tokio::bufread::{GzipDecoder, ZlibDecoder, ZstdDecoder},
    zstd::DParameter,
};
use axum::body::Body;
use bytes::Bytes;
use http::{HeaderMap, header::CONTENT_ENCODING};
use tokio_util::io::ReaderStream;

use super::BodyReader;
use crate::protocol::error::{ApiError, Cause};

/// The base-2 logarithm of the largest zstd window, which is the 8 MiB that HTTP allows (RFC 9659).
/// A body of a few bytes could otherwise make its decoder take 128 MiB.
const MAX_ZSTD_WINDOW_LOG: u32 = 23;

/// The compressions that HTTP has. Any other value, such as a mistaken `utf-8`, is ignored.
const COMPRESSIONS: [&str; 6] = ["gzip", "x-gzip", "deflate", "zstd", "br", "compress"];

/// Returns the body as it was before compression. It is decoded only as it is read, so a limit on
/// its size applies to the decoded bytes.
///
/// All of the compressed bytes, at most `limit`, have to come first. Otherwise a client could hold
/// megabytes of memory with a few kilobytes of an upload that it never finishes.
pub async fn decompress(
    reader: &mut BodyReader,
    headers: &HeaderMap,
    body: Body,
    limit: usize,
) -> Result<Body, ApiError> {
    let decode: fn(Cursor<Bytes>) -> Body = match compression_of(headers) {
        None => return Ok(body),
        Some("gzip" | "x-gzip") => |compressed| {
            let mut decoder = GzipDecoder::new(compressed);
            decoder.multiple_members(true);
            Body::from_stream(ReaderStream::new(decoder))
        },
        Some("deflate") => {
            |compressed| Body::from_stream(ReaderStream::new(ZlibDecoder::new(compressed)))
        }
        Some("zstd") => |compressed| {
            let window = DParameter::window_log_max(MAX_ZSTD_WINDOW_LOG);
            let mut decoder = ZstdDecoder::with_params(compressed, &[window]);
            decoder.multiple_members(true);
            Body::from_stream(ReaderStream::new(decoder))
        },
        Some(other) => {
            return Err(Cause::UnsupportedEncoding.because(format!(
                "usher cannot read the Content-Encoding `{other}`; use gzip, deflate or zstd, or \
                 none"
            )));
        }
    };
    Ok(decode(Cursor::new(reader.read(body, limit).await?)))
}

/// Refuses a compressed body where it would be read before its principal is known. A stranger could
/// otherwise take much memory with a few bytes.
pub fn refuse_compressed(headers: &HeaderMap) -> Result<(), ApiError> {
    match compression_of(headers) {
        Some(_) => Err(Cause::UnsupportedEncoding.because(
            "a request with a ticket cannot be compressed; send it as it is, or use the proxy",
        )),
        None => Ok(()),
    }
}

fn compression_of(headers: &HeaderMap) -> Option<&'static str> {
    let encoding = headers.get(CONTENT_ENCODING)?.as_bytes();
    COMPRESSIONS
        .into_iter()
        .find(|name| encoding.eq_ignore_ascii_case(name.as_bytes()))
}

#[cfg(test)]
mod tests {
    use async_compression::tokio::bufread::GzipEncoder;
    use futures_util::{StreamExt, stream};
    use http::HeaderValue;

    use super::*;
    use crate::http::principal::Principal;

    #[tokio::test(start_paused = true)]
    async fn an_unfinished_upload_is_not_decoded() {
        let compressed = ReaderStream::new(GzipEncoder::new(Cursor::new(vec![b' '; 1 << 20])));
        let never_ends = Body::from_stream(compressed.chain(stream::pending()));
        let headers = HeaderMap::from_iter([(CONTENT_ENCODING, HeaderValue::from_static("gzip"))]);
        let mut reader = BodyReader::new(None, Principal::Unknown);
        let error = decompress(&mut reader, &headers, never_ends, 2 << 20)
            .await
            .unwrap_err();
        assert_eq!(error.cause, Cause::RequestTimeout);
    }
}
