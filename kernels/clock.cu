// Kernels that do nothing but read the clock.

// Records the start of a phase whose first kernel takes no stamp.
KERNEL(1) timestamp(Stamp stamp) { record(stamp); }

// An injected delay. The fence lets the host see the progress mark for as long as the delay lasts.
KERNEL(1) spin(Stamp stamp, u64 ns) {
    record(stamp);
    __threadfence_system();
    for (u64 started = clock_ns(); clock_ns() - started < ns;) __nanosleep(100);
}

// The smallest step between two readings in a row, or 0 if the clock stood still or went back.
KERNEL(1) measure_tick(u64* tick) {
    constexpr u32 MAX_READINGS = 1 << 20, ENOUGH_STEPS = 64;
    u64 min_step = 0;
    u64 previous = clock_ns();
    for (u32 readings = 0, steps = 0; readings < MAX_READINGS && steps < ENOUGH_STEPS; readings++) {
        u64 now = clock_ns();
        if (now < previous) {
            min_step = 0;
            break;
        }
        if (now == previous) continue;
        if (steps++ == 0 || now - previous < min_step) min_step = now - previous;
        previous = now;
    }
    *tick = min_step;
}
