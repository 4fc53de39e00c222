//! The memory that all requests together may hold for their bodies and answers.
//!
//! A request is charged for what it holds now, and not for the most that it might come to hold:
//! most answers end long before their `max_tokens`.

use std::io::{self, Write};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use axum::body::{Body, Bytes, HttpBody};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use serde::Serialize;
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::http::{ApiError, discard, unreadable};
use crate::EngineError;
use crate::sync::lock;

/// This leaves room for 262,144 tokens as ids, or as text with every character escaped.
const MAX_BODY_BYTES: usize = 4 << 20;

/// Each request may hold this much outside the pool, so that short ones are served when large ones have filled it.
const FREE_BYTES: usize = 64 << 10;

/// Tokenising takes over a hundred times a text's size, so only this many bytes of larger bodies are worked on at once.
const MAX_PARSING_BYTES: usize = 6 << 20;
/// A body over [`FREE_BYTES`] counts as at least this much, which leaves most of the blocking threads to small ones.
const MIN_PARSING_BYTES: usize = 1 << 20;

/// The estimated size of one `Value`, including its key and its entry in a map.
const VALUE_BYTES: usize = 160;

pub(super) struct MemoryPool {
    limit: usize,
    used: AtomicUsize,
    parsing: Arc<Semaphore>,
}

impl MemoryPool {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, used: AtomicUsize::new(0), parsing: Arc::new(Semaphore::new(MAX_PARSING_BYTES)) })
    }

    pub fn reservation(self: &Arc<Self>) -> Reservation {
        Reservation(Arc::new(Held { pool: Arc::clone(self), bytes: Mutex::new(0) }))
    }

    /// Waits until a body of this size may be parsed and tokenised. A small one never waits.
    pub async fn parsing_permit(&self, body_bytes: usize) -> Option<OwnedSemaphorePermit> {
        if body_bytes <= FREE_BYTES {
            return None;
        }
        let weight = body_bytes.clamp(MIN_PARSING_BYTES, MAX_PARSING_BYTES) as u32;
        Arc::clone(&self.parsing).acquire_many_owned(weight).await.ok()
    }
}

/// The memory that one request is charged for. Clones share the charge, and the last to be dropped returns it.
#[derive(Clone)]
pub(super) struct Reservation(Arc<Held>);

struct Held {
    pool: Arc<MemoryPool>,
    bytes: Mutex<usize>,
}

impl Reservation {
    /// Takes `more` bytes, or nothing if the pool has no room for them.
    pub fn grow(&self, more: usize) -> Result<(), EngineError> {
        let Held { pool, bytes } = &*self.0;
        let mut bytes = lock(bytes);
        let charge = pooled(*bytes + more) - pooled(*bytes);
        let add = |used: usize| Some(used + charge).filter(|&used| used <= pool.limit);
        pool.used.try_update(Ordering::Relaxed, Ordering::Relaxed, add).map_err(|_| EngineError::NoMemory)?;
        *bytes += more;
        Ok(())
    }

    pub fn shrink(&self, less: usize) {
        self.0.shrink(less);
    }

    /// Reads a request's body, and charges its bytes as they arrive.
    pub async fn read_body(&self, body: Body) -> Result<Vec<u8>, ApiError> {
        let announced = body.size_hint().lower();
        let mut chunks = body.into_data_stream();
        let mut bytes = Vec::new();
        while let Some(chunk) = chunks.next().await {
            let chunk = chunk.map_err(unreadable)?;
            let room = if announced > MAX_BODY_BYTES as u64 || bytes.len() + chunk.len() > MAX_BODY_BYTES {
                Err(ApiError::new(
                    StatusCode::PAYLOAD_TOO_LARGE,
                    format!("the body is over {} MiB", MAX_BODY_BYTES >> 20),
                ))
            } else {
                self.grow(chunk.len()).map_err(ApiError::from)
            };
            if let Err(refusal) = room {
                self.shrink(bytes.len());
                drop(bytes);
                discard(Body::from_stream(chunks)).await;
                return Err(refusal);
            }
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes)
    }

    /// Serialises `value` as a reply. Its bytes have a reservation of their own, which lasts until the client has read
    /// them.
    pub fn json_reply(&self, value: &impl Serialize) -> Result<Response, EngineError> {
        let mut body = JsonBody { bytes: Vec::new(), memory: self.0.pool.reservation() };
        // Every map in a reply has keys that JSON allows, so only the writer can fail.
        let mut writer = io::BufWriter::new(&mut body);
        serde_json::to_writer(&mut writer, value).map_err(|_| EngineError::NoMemory)?;
        writer.into_inner().map_err(|_| EngineError::NoMemory)?;
        Ok(([(header::CONTENT_TYPE, "application/json")], Bytes::from_owner(body)).into_response())
    }
}

impl Held {
    fn shrink(&self, less: usize) {
        let mut bytes = lock(&self.bytes);
        let left = bytes.saturating_sub(less);
        self.pool.used.fetch_sub(pooled(*bytes) - pooled(left), Ordering::Relaxed);
        *bytes = left;
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.shrink(usize::MAX);
    }
}

/// The part of a request's `bytes` that comes out of the pool.
fn pooled(bytes: usize) -> usize {
    bytes.saturating_sub(FREE_BYTES)
}

struct JsonBody {
    bytes: Vec<u8>,
    memory: Reservation,
}

impl Write for JsonBody {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.memory.grow(bytes.len()).map_err(io::Error::other)?;
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl AsRef<[u8]> for JsonBody {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// About how much memory `value` takes.
pub(super) fn size_of_json(value: &Value) -> usize {
    let inside = match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(size_of_json).sum(),
        Value::Object(fields) => fields.iter().map(|(key, field)| key.len() + size_of_json(field)).sum(),
        _ => 0,
    };
    VALUE_BYTES + inside
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_pool_still_serves_small_requests_and_an_unread_reply_keeps_its_bytes() {
        let pool = MemoryPool::new(FREE_BYTES);
        let reply = pool.reservation().json_reply(&"a".repeat(2 * FREE_BYTES - 2)).unwrap();
        let other = pool.reservation();
        assert_eq!(other.grow(FREE_BYTES), Ok(()));
        assert_eq!(other.grow(1), Err(EngineError::NoMemory));

        drop(reply);
        assert_eq!(other.grow(FREE_BYTES), Ok(()));
        drop(other);
        assert_eq!(pool.used.load(Ordering::Relaxed), 0);
    }
}
