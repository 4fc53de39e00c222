//! How long it takes to search a record of 1 GiB, and in how much memory. The target is 5 s.
//!
//! `cargo bench -p stepwatch-timing --bench record`, on Linux. The record is in the page cache.

use std::error::Error;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use stepwatch_timing::{Monitor, MonitorConfig, Outcome, Part, Period, RecordReader, RequestInfo, RequestRecord};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const FILES: u64 = 16;
const FILE_SIZE: usize = 64 << 20;
/// Every request answers to this id too, as when a client always sends the same one.
const SHARED_ID: &str = "cmpl-00000000000000000000000000000000";

fn main() -> Result<()> {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let requests = write_record(folder.path())?;
    println!("1 GiB, {requests} requests, each of which missed an SLO\n");
    println!("{:<24}{:>8}{:>8}{:>10}", "", "wall s", "CPU s", "peak MiB");

    let open = || RecordReader::open(folder.path());
    let find = |id: &str| open()?.find(id, Period::default());
    assert!(measure("one id", || find(&id_of(requests / 2)))??.is_some());
    assert!(measure("an id on every line", || find(SHARED_ID))??.is_some());
    assert_eq!(measure("no id", || open()?.digest(Period::default()))??.missed, requests);
    Ok(())
}

fn measure<T>(name: &str, work: impl FnOnce() -> T) -> Result<T> {
    let cpu_before = cpu_seconds()?;
    let started = Instant::now();
    let result = work();
    let wall = started.elapsed().as_secs_f64();
    println!("{name:<24}{wall:>8.2}{:>8.2}{:>10.1}", cpu_seconds()? - cpu_before, peak_mib()?);
    Ok(result)
}

fn cpu_seconds() -> Result<f64> {
    let statistics = fs::read_to_string("/proc/thread-self/schedstat")?;
    Ok(statistics.split(' ').next().ok_or("no schedstat")?.parse::<f64>()? / 1e9)
}

fn peak_mib() -> Result<f64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB")).ok_or("no VmHWM")?;
    Ok(kib.trim().parse::<f64>()? / 1024.0)
}

/// Nothing but requests, since those are the lines that cost the most to read. Gives their number.
fn write_record(folder: &Path) -> Result<u64> {
    let mut request = late_request()?;
    let start = SystemTime::now();
    let mut requests = 0;
    for number in 0..FILES {
        let mut file = BufWriter::new(File::create(folder.join(format!("{number:02}.jsonl")))?);
        writeln!(file, r#"{{"type":"header","format":1}}"#)?;
        let mut length = 0;
        while length < FILE_SIZE {
            request.id = id_of(requests);
            request.arrived = (start + Duration::from_millis(requests)).into();
            let line = format!("{{\"type\":\"request\",{}\n", &serde_json::to_string(&request)?[1..]);
            file.write_all(line.as_bytes())?;
            length += line.len();
            requests += 1;
        }
        file.flush()?;
    }
    Ok(requests)
}

fn id_of(number: u64) -> String {
    format!("{:032x}", u128::from(number).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835))
}

fn late_request() -> Result<RequestRecord> {
    let mut config = MonitorConfig::default();
    config.slos = vec!["ttft<500ms@99%".parse()?];
    let monitor = Monitor::new(1, config)?;
    let mut info = RequestInfo::default();
    info.response_id = Some(SHARED_ID.into());
    let arrived = Instant::now();
    let at = |ms| arrived + Duration::from_millis(ms);

    let mut log = monitor.request_with(Arc::new(info), arrived);
    for (part, ms) in [(Part::Intake, 0), (Part::QueuedBatch, 2), (Part::Prefill, 900), (Part::Decode, 950)] {
        log.enter(part, at(ms));
    }
    (950..2_000).step_by(10).for_each(|ms| log.token(at(ms)));
    log.finish(Outcome::Stop, at(2_000));
    Ok(monitor.recent_requests(1).remove(0))
}
