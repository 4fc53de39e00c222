//! The command that `watch` runs after `--`.
//!
//! It shares this process's terminal, streams and process group, and depends on it for nothing. So it runs on if the
//! watcher is killed.

use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};

use libc::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, c_int, pid_t, siginfo_t};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

pub struct Child {
    pid: pid_t,
    signals: SignalsInfo<WithRawSiginfo>,
}

impl Child {
    /// `open_files` is the command's soft and hard limit on open files.
    pub fn spawn(command: &mut Command, (soft, hard): (u64, u64)) -> io::Result<Self> {
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(move || rlimit::Resource::NOFILE.set(soft, hard)) };
        let signals = SignalsInfo::new([SIGCHLD, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2])?;
        let pid = command.spawn()?.id() as pid_t;
        // It is handled only now, so that the child inherits `nohup`'s ignoring of it.
        signals.add_signal(SIGHUP)?;
        Ok(Self { pid, signals })
    }

    /// Passes signals on until the child exits. `on_stop` is called before each that asks it to stop.
    pub fn wait(mut self, mut on_stop: impl FnMut()) -> ExitStatus {
        unblock_signals();
        loop {
            for signal in self.signals.wait() {
                if [SIGINT, SIGTERM].contains(&signal.si_signo) {
                    on_stop();
                }
                if signal.si_signo != SIGCHLD && !(is_from_keyboard(&signal) && self.shares_process_group()) {
                    // SAFETY: `kill` takes no pointer. The child has not been reaped, so its id is still its own.
                    unsafe { libc::kill(self.pid, signal.si_signo) };
                }
            }
            if let Some(status) = self.reap() {
                return status;
            }
        }
    }

    /// A launcher such as `timeout` or `setsid` starts a group of its own, which the terminal does not signal.
    fn shares_process_group(&self) -> bool {
        // SAFETY: neither call takes a pointer.
        unsafe { libc::getpgid(self.pid) == libc::getpgrp() }
    }

    /// The first process of a container also inherits the engine's orphans, so this reaps every process that has exited.
    fn reap(&self) -> Option<ExitStatus> {
        loop {
            let mut status: c_int = 0;
            // SAFETY: `status` is valid for the call.
            match unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) } {
                pid if pid == self.pid => return Some(ExitStatus::from_raw(status)),
                ..=0 => return None,
                _ => {}
            }
        }
    }
}

/// This thread takes every signal, even those that the watcher's parent had blocked.
fn unblock_signals() {
    // SAFETY: the set is valid for both calls, and `sigemptyset` initialises it.
    unsafe {
        let mut none: libc::sigset_t = std::mem::zeroed();
        libc::sigemptyset(&mut none);
        libc::pthread_sigmask(libc::SIG_SETMASK, &none, std::ptr::null_mut());
    }
}

/// The terminal sends such a signal to the whole group, and engines take a second Ctrl-C as an order to stop at once.
fn is_from_keyboard(signal: &siginfo_t) -> bool {
    // SAFETY: the kernel fills in the sender's fields for these two signals, with zeros if it sent them itself.
    [SIGINT, SIGQUIT].contains(&signal.si_signo) && signal.si_code > 0 && unsafe { signal.si_pid() } == 0
}

/// The code that a shell would give for it.
pub fn exit_code(status: ExitStatus) -> i32 {
    status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0))
}
