//! A socket that gives up on a client that has stopped reading, and records when it was last active.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, Sleep, sleep};

use crate::sync::lock;

pub(super) struct Socket {
    stream: TcpStream,
    activity: Activity,
    write_timeout: Duration,
    /// This timer runs while a write is blocked.
    stall: Option<Pin<Box<Sleep>>>,
}

impl Socket {
    pub fn new(stream: TcpStream, activity: Activity, write_timeout: Duration) -> Self {
        // Nagle's algorithm would hold a token's chunk back until the one before it is acknowledged.
        let _ = stream.set_nodelay(true);
        Self { stream, activity, write_timeout, stall: None }
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(self: Pin<&mut Self>, context: &mut Context, slices: &[IoSlice]) -> Poll<io::Result<usize>> {
        let Self { stream, activity, write_timeout, stall } = self.get_mut();
        if let written @ Poll::Ready(_) = Pin::new(stream).poll_write_vectored(context, slices) {
            *stall = None;
            activity.record_write();
            return written;
        }
        ready!(stall.get_or_insert_with(|| Box::pin(sleep(*write_timeout))).as_mut().poll(context));
        Poll::Ready(Err(io::Error::new(io::ErrorKind::TimedOut, "the client stopped reading")))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

/// What the listener knows of a connection when it chooses one to close.
#[derive(Clone)]
pub(super) struct Activity(Arc<Mutex<ConnectionState>>);

struct ConnectionState {
    /// When the connection was last accepted, sent a whole request head, or was written to.
    last_active: Instant,
    has_had_request: bool,
    permits: usize,
}

/// Keeps a connection from being closed for another, until it is dropped.
pub(super) struct Busy {
    activity: Activity,
    _permit: OwnedSemaphorePermit,
}

impl Activity {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(ConnectionState { last_active: Instant::now(), has_had_request: false, permits: 0 })))
    }

    pub fn record_request(&self) {
        let mut state = lock(&self.0);
        state.last_active = Instant::now();
        state.has_had_request = true;
    }

    pub fn record_write(&self) {
        lock(&self.0).last_active = Instant::now();
    }

    pub fn hold(&self, permit: OwnedSemaphorePermit) -> Busy {
        lock(&self.0).permits += 1;
        Busy { activity: self.clone(), _permit: permit }
    }

    pub fn has_had_request(&self) -> bool {
        lock(&self.0).has_had_request
    }

    /// Returns `None` while a `POST` request is being answered.
    pub fn idle_since(&self) -> Option<Instant> {
        let state = lock(&self.0);
        (state.permits == 0).then_some(state.last_active)
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        lock(&self.activity.0).permits -= 1;
    }
}
