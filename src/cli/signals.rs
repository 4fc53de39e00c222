//! SIGTERM and SIGINT.

use tokio::signal::unix::{Signal, SignalKind, signal};

/// The signals, for a command that shuts down in order.
pub struct Signals {
    terminate: Signal,
    interrupt: Signal,
}

impl Signals {
    pub fn new() -> std::io::Result<Self> {
        Ok(Self { terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())? })
    }

    /// The number of the next SIGTERM or SIGINT.
    pub async fn next(&mut self) -> i32 {
        tokio::select! {
            _ = self.terminate.recv() => libc::SIGTERM,
            _ = self.interrupt.recv() => libc::SIGINT,
        }
    }
}

/// For a command that has nothing to finish. Any other process ends on these signals by default, but
/// the kernel drops them for PID 1, as in a container, unless it has a handler.
pub fn exit_on_signals_as_pid_1() {
    extern "C" fn exit(signal: libc::c_int) {
        // SAFETY: `_exit` may be called in a signal handler.
        unsafe { libc::_exit(128 + signal) }
    }
    if std::process::id() == 1 {
        for signal in [libc::SIGTERM, libc::SIGINT] {
            // SAFETY: the handler has the right signature, and does only what a handler may.
            unsafe { libc::signal(signal, exit as extern "C" fn(libc::c_int) as libc::sighandler_t) };
        }
    }
}
