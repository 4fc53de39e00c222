//! The text format, encoded once, with only the values that changed rewritten at a scrape.
//!
//! An inference router scrapes 20 times a second, and on the CPU each scrape takes a core from a
//! rank. Between two of them the names and labels stand still, and so do most values.

use std::fmt::Write;
use std::ops::Range;
use std::sync::Arc;

use prometheus::TextEncoder;
use prometheus::proto::MetricFamily;

use crate::metrics::series::Reading;
use crate::metrics::source::Source;

pub(crate) struct Text {
    latest: Arc<String>,
    slots: Vec<Slot>,
    /// A value for each slot. Each source fills the next few.
    values: Vec<f64>,
    sources: Vec<Source>,
}

/// A sample's value as the latest text has it.
struct Slot {
    place: Range<usize>,
    value: f64,
}

impl Text {
    /// There is a source for each series of the `families`, in their order.
    pub fn new(families: &[MetricFamily], sources: Vec<Source>) -> Self {
        let text = TextEncoder.encode_to_string(families).expect("each family has a name and a series");
        let mut slots = Vec::new();
        let mut start = 0;
        for line in text.split_terminator('\n') {
            let end = start + line.len();
            if !line.starts_with('#') {
                let (_, digits) = line.rsplit_once(' ').expect("a sample ends with its value");
                slots.push(Slot { place: end - digits.len()..end, value: digits.parse().expect("it is a number") });
            }
            start = end + 1;
        }
        Self { latest: Arc::new(text), values: slots.iter().map(|slot| slot.value).collect(), slots, sources }
    }

    pub fn current(&mut self, readings: &[Reading]) -> Arc<String> {
        let mut filled = 0;
        for source in &self.sources {
            filled += source.update(readings, &mut self.values[filled..]);
        }
        self.latest = Arc::new(self.rewritten());
        Arc::clone(&self.latest)
    }

    fn rewritten(&mut self) -> String {
        let mut text = String::with_capacity(self.latest.len() + self.latest.len() / 64);
        let mut copied = 0;
        for (slot, &value) in self.slots.iter_mut().zip(&self.values) {
            let start = text.len() + (slot.place.start - copied);
            if value.to_bits() == slot.value.to_bits() {
                slot.place = start..start + slot.place.len();
            } else {
                text.push_str(&self.latest[copied..slot.place.start]);
                copied = slot.place.end;
                push_value(&mut text, value);
                *slot = Slot { place: start..text.len(), value };
            }
        }
        text + &self.latest[copied..]
    }
}

/// Most values are counts, which read the same as integers and are far quicker to write.
fn push_value(text: &mut String, value: f64) {
    let count = value as u32;
    let written = if f64::from(count) == value { write!(text, "{count}") } else { write!(text, "{value}") };
    written.expect("a string takes any text");
}
