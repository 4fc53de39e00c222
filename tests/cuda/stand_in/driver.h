// What the stand-in libraries share.
#pragma once

#include <cstddef>
#include <functional>

struct Stream;

// Runs `work` in the stream's order, or adds it to the graph that is being captured. False if the
// stream's device is not current on this thread.
bool enqueue(Stream* stream, std::function<void()> work);

int device_of(Stream* stream);

int current_device();

// For a call that may wait for the whole of the current device: invalidates the captures that are
// open on it, and returns whether there were any.
bool disturb_captures();

// Whether the bytes lie within one allocation on the current device.
bool is_allocated(const void* start, size_t bytes);
