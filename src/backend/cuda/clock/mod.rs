//! The device's clock, for our ranks and for other engines' streams.

mod device_clock;
mod stamps;
mod timer;

pub use device_clock::DeviceClock;
pub use stamps::{DeviceMark, Stamp, Stamps, add_spans, most_readings};
pub use timer::Timer;
