//! The device's clock, for our ranks and for other engines' streams.

mod device_clock;
mod stamps;

pub use device_clock::DeviceClock;
pub use stamps::{DeviceMark, Stamp, Stamps, add_spans, clock_source, most_readings};
