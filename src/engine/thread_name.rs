//! Names for the actors' threads, which ractor starts without any.

/// So that `top -H` shows which thread is which, and `taskset` can pin a rank. Only Linux takes it.
pub(super) fn name_this_thread(name: &str) {
    // The name is only a convenience.
    let _ = std::fs::write("/proc/thread-self/comm", name);
}
