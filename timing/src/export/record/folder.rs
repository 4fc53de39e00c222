//! The record's files: their names, the one that is being written, and the limit on them all.
//!
//! Files are numbered, so that their order does not hang on the clock. A writer locks its file,
//! which tells others in the same folder to leave it alone.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::export::files::{append_privately, append_whole, create_private_folder, make_private};
use crate::export::record::file::starts_with_header;
use crate::export::record::fsync::Syncer;
use crate::timestamp::Timestamp;

/// The record loses this fraction of itself at a time.
const FILES_IN_LIMIT: u64 = 16;
/// What a file takes of a disk, however little it holds.
const MIN_FILE_BYTES: u64 = 4 << 10;
/// How often a writer looks at what others have added to the folder.
const SURVEY_EVERY: Duration = Duration::from_secs(10);

pub(crate) struct Folder {
    path: PathBuf,
    limit: u64,
    header: Vec<u8>,
    current: Option<OpenFile>,
    survey_due: Instant,
    syncer: Syncer,
}

struct OpenFile {
    file: File,
    stored: StoredFile,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct StoredFile {
    number: u64,
    path: PathBuf,
    length: u64,
}

impl Folder {
    /// A disk that is full may have room later, and is no reason not to serve.
    pub fn open(path: &Path, limit: u64, header: Vec<u8>, syncer: Syncer) -> io::Result<Self> {
        let path = std::path::absolute(path)?;
        make_earlier_files_private(&path);
        let survey_due = Instant::now() + SURVEY_EVERY;
        let mut folder = Self { path, limit, header, current: None, survey_due, syncer };
        match folder.start_file() {
            Ok(file) => folder.current = Some(file),
            Err(error) if matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) => {}
            Err(error) => return Err(error),
        }
        Ok(folder)
    }

    /// Appends the first of `lines` and as many more as fit in the same file, and says how many.
    pub fn append(&mut self, lines: &[Vec<u8>]) -> io::Result<usize> {
        let file_size = self.file_size();
        let mut usable = self.current.take().filter(OpenFile::is_intact);
        usable.take_if(|open| open.stored.length + lines[0].len() as u64 > file_size);
        if Instant::now() >= self.survey_due {
            self.survey_due = Instant::now() + SURVEY_EVERY;
            usable.take_if(|open| self.is_overtaken(&open.stored));
        }
        let open = usable.map_or_else(|| self.start_file(), Ok)?;
        let OpenFile { file, stored } = self.current.insert(open);

        let mut end = stored.length;
        let fitting = lines.iter().take_while(|line| {
            end += line.len() as u64;
            end <= file_size
        });
        let count = fitting.count().max(1);
        let bytes = lines[..count].concat();
        append_whole(file, &bytes)?;
        stored.length += bytes.len() as u64;
        self.syncer.mark_changed(&stored.path);
        Ok(count)
    }

    fn file_size(&self) -> u64 {
        (self.limit / FILES_IN_LIMIT).max(MIN_FILE_BYTES)
    }

    /// Beside a busy writer, a quiet one's file becomes the oldest, and its last lines would be the
    /// first to go once it has died.
    fn is_overtaken(&self, own: &StoredFile) -> bool {
        let files = self.stored_files().unwrap_or_default();
        files.iter().filter(|file| file.number > own.number).map(|file| file.length).sum::<u64>() > self.limit / 2
    }

    fn start_file(&self) -> io::Result<OpenFile> {
        let new_folders = self.path.ancestors().take_while(|folder| !folder.exists()).count();
        create_private_folder(&self.path)?;
        let files = self.stored_files()?;
        self.make_room(&files);

        let mut number = files.last().map_or(0, |newest| newest.number);
        let (file, path) = loop {
            number += 1;
            let path = self.path.join(file_name(number, Timestamp::now()));
            match append_privately().create_new(true).open(&path) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                created => break (created?, path),
            }
        };
        // Without locks another writer may delete this file, and the next append then starts anew.
        let _ = file.try_lock();
        append_whole(&file, &self.header).inspect_err(|_| drop(fs::remove_file(&path)))?;
        // A new name is on the disk only once the folder that holds it is synced too.
        for changed in path.ancestors().take(2 + new_folders) {
            self.syncer.mark_changed(changed);
        }
        Ok(OpenFile { file, stored: StoredFile { number, path, length: self.header.len() as u64 } })
    }

    /// Deletes the oldest of `files` until another fits within the limit.
    fn make_room(&self, files: &[StoredFile]) {
        let size = |file: &StoredFile| file.length.max(MIN_FILE_BYTES);
        let mut needed = self.file_size() + files.iter().map(size).sum::<u64>();
        for file in files {
            if needed > self.limit && file.delete_unless_in_use() {
                needed -= size(file);
            }
        }
    }

    /// The regular files with names that a record gives, oldest first.
    fn stored_files(&self) -> io::Result<Vec<StoredFile>> {
        let stored = |entry: fs::DirEntry| {
            let number = number_in(entry.file_name().to_str()?)?;
            let length = entry.metadata().ok().filter(fs::Metadata::is_file)?.len();
            Some(StoredFile { number, path: entry.path(), length })
        };
        let mut files: Vec<StoredFile> = fs::read_dir(&self.path)?.flatten().filter_map(stored).collect();
        files.sort();
        Ok(files)
    }
}

impl OpenFile {
    /// False once it has been deleted, moved or cut, or a failed write has left half a line in it.
    fn is_intact(&self) -> bool {
        fs::metadata(&self.stored.path).is_ok_and(|found| found.len() == self.stored.length)
    }
}

impl StoredFile {
    /// Whether it is gone, which another writer may have seen to.
    fn delete_unless_in_use(&self) -> bool {
        let is_locked = |file: File| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock));
        // Another user's file cannot be opened to see whether it is locked.
        let is_another_user_s = |error: io::Error| error.kind() == io::ErrorKind::PermissionDenied;
        if File::open(&self.path).map_or_else(is_another_user_s, is_locked) {
            return false;
        }
        fs::remove_file(&self.path).err().is_none_or(|error| error.kind() == io::ErrorKind::NotFound)
    }
}

/// Version 0.1.0 left the modes to the umask. A file that was renamed to keep it is known by its header.
fn make_earlier_files_private(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let is_record =
            || entry.file_name().to_str().and_then(number_in).is_some() || starts_with_header(&entry.path());
        if entry.file_type().is_ok_and(|kind| kind.is_file()) && is_record() {
            make_private(&entry.path());
        }
    }
}

/// As in `stepwatch-00000042-20261227T073000Z.jsonl`.
fn file_name(number: u64, now: Timestamp) -> String {
    let time = humantime::format_rfc3339_seconds(now.into()).to_string().replace(['-', ':'], "");
    format!("stepwatch-{number:08}-{time}.jsonl")
}

fn number_in(name: &str) -> Option<u64> {
    let (number, time) = name.strip_prefix("stepwatch-")?.strip_suffix("Z.jsonl")?.split_once('-')?;
    let (day, second) = time.split_once('T')?;
    let is_digits = |text: &str, lengths: std::ops::RangeInclusive<usize>| {
        lengths.contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_digit())
    };
    (is_digits(number, 8..=18) && is_digits(day, 8..=8) && is_digits(second, 6..=6)).then(|| number.parse().ok())?
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: u64 = 64 << 10;

    fn open(path: &Path) -> Folder {
        Folder::open(path, LIMIT, b"header\n".into(), Syncer::spawn(|_| Ok(())).unwrap()).unwrap()
    }

    /// A line of 100 bytes for each number.
    fn write(folder: &mut Folder, numbers: std::ops::Range<u32>) {
        let lines: Vec<Vec<u8>> = numbers.map(|number| format!("{number:099}\n").into()).collect();
        let mut rest = &lines[..];
        while !rest.is_empty() {
            rest = &rest[folder.append(rest).unwrap()..];
        }
    }

    fn numbers(folder: &Folder) -> Vec<u32> {
        let in_file = |file: StoredFile| {
            let text = fs::read_to_string(file.path).unwrap();
            text.strip_prefix("header\n").unwrap().lines().map(|line| line.parse().unwrap()).collect::<Vec<u32>>()
        };
        folder.stored_files().unwrap().into_iter().flat_map(in_file).collect()
    }

    #[test]
    fn the_oldest_files_go_at_the_limit_whatever_the_clock_said_and_other_files_stay() {
        let path = tempfile::tempdir().unwrap();
        let others = ["notes.jsonl", "stepwatch-1-incident.jsonl", "stepwatch-00000001-20261227T073000Z.jsonl.bak"];
        others.iter().for_each(|name| fs::write(path.path().join(name), vec![b'x'; LIMIT as usize]).unwrap());
        let from_the_future = path.path().join("stepwatch-00000007-29990101T000000Z.jsonl");
        fs::write(&from_the_future, "header\n").unwrap();

        let mut folder = open(path.path());
        for start in (0..2_000).step_by(50) {
            write(&mut folder, start..start + 50);
            assert!(folder.stored_files().unwrap().iter().map(|file| file.length).sum::<u64>() <= LIMIT);
        }
        assert_eq!(numbers(&folder), Vec::from_iter(2_000 - 16 * 40..2_000));
        assert!(others.iter().all(|name| path.path().join(name).exists()));
        assert!(!from_the_future.exists());
    }

    #[test]
    fn what_is_written_is_synced_unasked_and_a_stuck_sync_holds_up_no_line() {
        let parent = tempfile::tempdir().unwrap();
        let path = parent.path().join("record");
        let (disk, synced) = crossbeam_channel::unbounded();
        let (release, held) = crossbeam_channel::bounded::<()>(0);
        let sync = move |path: &Path| {
            let _ = disk.send(path.to_owned());
            let _ = held.recv();
            Ok(())
        };
        let syncer = Syncer::spawn(sync).unwrap();
        let mut folder = Folder::open(&path, LIMIT, b"header\n".into(), syncer.clone()).unwrap();
        let file = folder.stored_files().unwrap().remove(0).path;
        assert_eq!(synced.recv_timeout(Duration::from_secs(60)).unwrap(), parent.path());
        write(&mut folder, 0..3);
        assert_eq!(numbers(&folder), [0, 1, 2]);

        drop(release);
        syncer.flush().unwrap();
        assert_eq!(Vec::from_iter(synced.try_iter()), [path, file.clone(), file]);
        syncer.flush().unwrap();
        assert!(synced.is_empty(), "an idle record leaves the disk alone");
    }

    #[test]
    fn a_busy_writer_spares_a_quiet_one_s_file_and_what_that_wrote_last() {
        let path = tempfile::tempdir().unwrap();
        let mut quiet = open(path.path());
        let mut busy = open(path.path());
        write(&mut quiet, 0..1);
        write(&mut busy, 100..2_000);
        assert_eq!(numbers(&busy)[0], 0);

        quiet.survey_due = Instant::now();
        write(&mut quiet, 1..2);
        drop(quiet);
        write(&mut busy, 2_000..2_200);
        assert!(numbers(&busy).contains(&1));
    }

    #[test]
    fn a_folder_that_is_deleted_or_a_file_that_is_emptied_starts_again_with_a_header() {
        let parent = tempfile::tempdir().unwrap();
        let path = parent.path().join("a/record");
        let mut folder = open(&path);
        write(&mut folder, 0..3);
        fs::remove_dir_all(parent.path().join("a")).unwrap();
        write(&mut folder, 3..5);
        assert_eq!(numbers(&folder), [3, 4]);

        let emptied = folder.stored_files().unwrap().remove(0).path;
        File::create(&emptied).unwrap();
        write(&mut folder, 5..6);
        fs::remove_file(emptied).unwrap();
        assert_eq!(numbers(&folder), [5]);
    }
}
