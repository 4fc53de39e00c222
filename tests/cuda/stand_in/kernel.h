// How the stand-in driver sees a kernel that was compiled for the host.
#pragma once

struct Dim {
    unsigned x, y, z;
};

struct Kernel {
    unsigned threads;
    unsigned parameters;
    unsigned sizes[16];
    void (*call)(void** arguments);
    // False if threads diverged at a shuffle or barrier.
    bool (*run)(const Kernel* kernel, Dim grid, unsigned shared_bytes, void** arguments);
};
