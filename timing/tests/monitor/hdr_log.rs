//! The interval log.

use std::path::Path;

use hdrhistogram::serialization::interval_log::{IntervalLogIterator, LogEntry};
use stepwatch_timing::{Monitor, MonitorConfig};

use crate::rig::*;

fn logging_to(path: &Path) -> MonitorConfig {
    let mut config = config(&[]);
    config.hdr_log = Some(path.into());
    config
}

/// The largest value of each interval with this tag.
fn maxima(path: &Path, tag: &str) -> Vec<u64> {
    let log = std::fs::read(path).unwrap();
    let intervals = IntervalLogIterator::new(&log).filter_map(|entry| match entry.unwrap() {
        LogEntry::Interval(interval) if interval.tag().unwrap().as_str() == tag => Some(interval.max() as u64),
        _ => None,
    });
    intervals.collect()
}

#[test]
fn each_interval_holds_only_its_own_samples_and_a_restart_appends() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("latency log.hlog");
    let mut walls = Vec::new();
    for _ in 0..2 {
        let mut rig = Rig::with(1, logging_to(&path));
        for delay in [5_000 * US, 0] {
            walls.push(rig.run(1, |_| delay).wall_ns);
            rig.monitor.flush().unwrap();
        }
        rig.monitor.flush().unwrap();
    }
    let logged = maxima(&path, "step");
    assert_eq!(logged.len(), 4);
    assert!(logged.iter().zip(&walls).all(|(logged, wall)| logged.abs_diff(*wall) < wall / 100), "{logged:?}");
    assert_eq!((maxima(&path, "delta_gate").len(), maxima(&path, "ttft").len()), (4, 0));
}

#[test]
fn a_log_that_cannot_be_written_is_refused_at_once_by_name() {
    let folder = tempfile::tempdir().unwrap();
    let message = Monitor::new(1, logging_to(&folder.path().join("absent/a.hlog"))).unwrap_err().to_string();
    assert!(message.starts_with("cannot write the HDR log") && message.contains("absent/a.hlog"), "{message}");
}

#[test]
fn half_a_line_that_an_earlier_process_left_does_not_spoil_the_log() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("latency.hlog");
    for torn in ["Tag=step,1766000000.000,5.0", "Ta", "#[stepwatch: val", ""] {
        let mut rig = Rig::with(1, logging_to(&path));
        rig.run(1, healthy);
        rig.monitor.flush().unwrap();
        std::fs::write(&path, std::fs::read_to_string(&path).unwrap() + torn).unwrap();
    }
    assert_eq!(maxima(&path, "step").len(), 4);
}
