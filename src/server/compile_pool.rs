//! The threads that compile grammars, apart from those that tokenise.

use std::sync::Arc;

use axum::http::StatusCode;
use tokio::sync::{Semaphore, oneshot};

use super::http::ApiError;
use crate::text::COMPILE_STACK_BYTES;

const MAX_THREADS: usize = 4;
/// The most compiles that may run or wait at once.
const MAX_COMPILES: usize = 256;

pub(super) struct CompilePool {
    threads: Arc<Semaphore>,
    places: Semaphore,
}

impl CompilePool {
    /// It takes at most half the cores, so that compiles leave room for decoding. It has two threads at least, so
    /// that one slow compile never holds up the others.
    pub fn new() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self::with_limits((cores / 2).clamp(2, MAX_THREADS), MAX_COMPILES)
    }

    fn with_limits(threads: usize, compiles: usize) -> Self {
        Self { threads: Arc::new(Semaphore::new(threads)), places: Semaphore::new(compiles) }
    }

    /// Runs `compile` in its turn. If this future is dropped while it waits, `compile` never runs. If it is dropped
    /// later, the function that `compile` is given starts to return true.
    pub async fn run<T: Send + 'static>(
        &self,
        compile: impl FnOnce(&dyn Fn() -> bool) -> T + Send + 'static,
    ) -> Result<T, ApiError> {
        let full = "too many grammars are waiting to be compiled; try again shortly";
        let _place = self.places.try_acquire().map_err(|_| ApiError::new(StatusCode::TOO_MANY_REQUESTS, full))?;
        let thread = Arc::clone(&self.threads).acquire_owned().await.map_err(failed)?;
        let (sender, receiver) = oneshot::channel();
        // Each compile gets a new thread, so that the stack that a deep grammar touched is freed afterwards.
        let builder = std::thread::Builder::new().name("grammar".into()).stack_size(COMPILE_STACK_BYTES);
        let work = move || {
            let compiled = compile(&|| sender.is_closed());
            let _ = sender.send(compiled);
            drop(thread);
        };
        builder.spawn(work).map_err(failed)?;
        receiver.await.map_err(failed)
    }
}

fn failed(cause: impl std::fmt::Display) -> ApiError {
    ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, format!("the server could not compile the grammar: {cause}"))
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_full_queue_refuses_and_abandoned_compiles_stop_or_never_start() {
        let pool = CompilePool::with_limits(1, 2);
        let (report, reports) = std::sync::mpsc::channel();
        let until_abandoned = |name: &'static str| {
            let report = report.clone();
            Box::pin(pool.run(move |is_abandoned| {
                let started = Instant::now();
                while !is_abandoned() && started.elapsed() < Duration::from_secs(10) {
                    std::thread::sleep(Duration::from_millis(1));
                }
                report.send((name, is_abandoned())).unwrap();
            }))
        };
        let mut running = until_abandoned("running");
        let mut waiting = until_abandoned("waiting");
        assert!(running.as_mut().now_or_never().is_none());
        assert!(waiting.as_mut().now_or_never().is_none());
        assert_eq!(pool.run(|_| ()).await.unwrap_err().status, StatusCode::TOO_MANY_REQUESTS);

        drop(waiting);
        drop(running);
        assert_eq!(pool.run(|_| 7).await.unwrap(), 7);
        assert_eq!(reports.try_iter().collect::<Vec<_>>(), [("running", true)]);
    }
}
