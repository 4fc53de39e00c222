//! What a server remembers of its record, so that it can be asked every few seconds.
//!
//! The files are cut into chunks, and each chunk keeps its tally, its times and a filter of its ids. A question then reads
//! only the lines that are new, and the chunks that lie across an end of its period or may hold its id.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use crate::export::record::coverage::{Activity, Runs};
use crate::export::record::file::{RecordError, RecordFile};
use crate::export::record::reader::list_files;
use crate::export::record::request_header::Period;
use crate::export::record::scan::{Requests, Scan, hash_of};
use crate::export::record::search::Search;
use crate::export::record::tally::Tally;

/// That is about 4,000 requests.
const CHUNK_BYTES: u64 = 4 << 20;
/// Beyond this, the oldest chunks give up their tallies, and are read again when they are needed.
const MAX_TALLY_BYTES: usize = 48 << 20;
/// With two ids for each request, one chunk in 200 is read for an id that it lacks.
const FILTER_BITS: usize = 1 << 17;

#[derive(Default)]
pub(crate) struct RecordIndex {
    files: BTreeMap<Arc<RecordFile>, Vec<Chunk>>,
    /// The requests that have no end in any chunk so far.
    running: Requests,
}

struct Chunk {
    bytes: Range<u64>,
    activity: Activity,
    ids: IdFilter,
    /// Of the requests that ended in it, and its events.
    tally: Option<Tally>,
}

impl RecordIndex {
    /// Reads what has been added to the record in `folder`, and forgets what has gone.
    pub fn update(&mut self, folder: &Path) -> Result<(), RecordError> {
        let (files, _) = list_files(folder)?;
        self.files.retain(|known, _| files.binary_search(known).is_ok());
        // A file that was renamed or put back may have sightings of requests whose ends have already been read.
        let is_out_of_order = |file: &Arc<RecordFile>| {
            self.files.range(Arc::clone(file)..).next().is_some_and(|(next, _)| next != file && next.run == file.run)
        };
        if files.iter().any(is_out_of_order) {
            *self = Self::default();
        }
        self.running
            .retain(|_, request| request.lines.place().is_some_and(|place| self.files.contains_key(&place.file)));
        for file in files {
            while self.read_on(&file)? {
                self.keep_tallies_within_limit();
            }
        }
        Ok(())
    }

    /// The requests and events of `period`, and the runs. The running requests of `own_run` are left out, because the
    /// caller has them as they are now.
    pub fn tally(&self, period: Period, own_run: &str) -> Result<(Tally, Runs), RecordError> {
        let mut sum = Tally::default();
        let mut runs = Runs::default();
        for (file, chunk) in self.chunks() {
            runs.add(file, &chunk.activity);
            let (is_within, is_outside) = chunk.activity.span.map_or((true, false), |(first, last)| {
                let is_outside =
                    period.since.is_some_and(|since| last < since) || period.until.is_some_and(|until| until < first);
                (period.overlaps(first, 0) && period.overlaps(last, 0), is_outside)
            });
            match &chunk.tally {
                _ if is_outside => {}
                Some(tally) if is_within => sum.add_all(tally),
                _ => {
                    let mut scan = Scan::new(period);
                    let unused = &mut Activity::default();
                    file.scan(Some(chunk.bytes.clone()), |r#type, line, place| {
                        scan.add_line(r#type, line, place, unused, |_| {})
                    })?;
                    sum.add_all(&scan.pause().0);
                }
            }
        }
        runs.kills(self.running.values()).into_iter().for_each(|event| sum.add_event(event, period));
        for request in self.running.values() {
            if request.lines.place().is_some_and(|place| place.file.run != own_run) {
                sum.add_request(request.clone(), period);
            }
        }
        Ok((sum, runs))
    }

    pub fn search(&self, search: &mut Search) -> Result<(), RecordError> {
        let query = search.query;
        for (file, chunk) in self.chunks().filter(|(_, chunk)| chunk.ids.may_contain(&query.id)) {
            file.scan(Some(chunk.bytes.clone()), |r#type, line, place| search.add_line(r#type, line, place))?;
        }
        Ok(())
    }

    fn chunks(&self) -> impl Iterator<Item = (&Arc<RecordFile>, &Chunk)> {
        self.files.iter().flat_map(|(file, chunks)| chunks.iter().map(move |chunk| (file, chunk)))
    }

    /// Fills the file's last chunk, or a new one, and says whether there was anything to read.
    fn read_on(&mut self, file: &Arc<RecordFile>) -> Result<bool, RecordError> {
        let chunks = self.files.entry(Arc::clone(file)).or_default();
        let start = chunks.last().map_or(0, |last| last.bytes.end);
        if !file.path.metadata().is_ok_and(|found| found.len() > start) {
            return Ok(false);
        }
        if chunks.last().is_none_or(|last| last.bytes.end - last.bytes.start >= CHUNK_BYTES) {
            let tally = Some(Tally::default());
            chunks.push(Chunk { bytes: start..start, activity: Activity::default(), ids: IdFilter::new(), tally });
        }
        let chunk = chunks.last_mut().expect("there is one now");
        // After an error the same lines are read again, so nothing is counted before the scan has succeeded.
        let mut scan = Scan::resume(Period::default(), self.running.clone());
        chunk.bytes.end = file.scan(Some(start..chunk.bytes.start + CHUNK_BYTES), |r#type, line, place| {
            scan.add_line(r#type, line, place, &mut chunk.activity, |header| {
                header.ids().for_each(|id| chunk.ids.insert(id))
            });
        })?;
        let (added, running) = scan.pause();
        self.running = running;
        if let Some(tally) = &mut chunk.tally {
            tally.add_all(&added);
        }
        Ok(chunk.bytes.end > start)
    }

    fn keep_tallies_within_limit(&mut self) {
        let mut chunks: Vec<&mut Chunk> = self.files.values_mut().flatten().collect();
        chunks.sort_by_key(|chunk| chunk.activity.span);
        let mut bytes = 0;
        for chunk in chunks.into_iter().rev() {
            bytes += chunk.tally.as_ref().map_or(0, Tally::bytes);
            chunk.tally.take_if(|_| bytes > MAX_TALLY_BYTES);
        }
    }
}

/// A Bloom filter.
struct IdFilter(Vec<u64>);

impl IdFilter {
    fn new() -> Self {
        Self(vec![0; FILTER_BITS / 64])
    }

    fn insert(&mut self, id: &str) {
        Self::bits(id).into_iter().for_each(|bit| self.0[bit / 64] |= 1 << (bit % 64));
    }

    fn may_contain(&self, id: &str) -> bool {
        Self::bits(id).into_iter().all(|bit| self.0[bit / 64] & (1 << (bit % 64)) != 0)
    }

    fn bits(id: &str) -> [usize; 3] {
        let hash = hash_of(id);
        [0, 21, 42].map(|shift| (hash >> shift) as usize % FILTER_BITS)
    }
}
