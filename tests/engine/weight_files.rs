//! Ranks that restart after their weight file has changed: the same answers, or an error that names it.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use stepwatch::backend::cpu::{Cpu, CpuOptions};
use stepwatch::{Engine, Model, Request};

use crate::reference::fixture;
use crate::{config, metric};

const WEIGHTS: &str = "model.safetensors";

/// Changes the file between two equal requests, the second of which restarts the ranks. Gives that
/// request's error, or checks that its logits are those of the first.
fn restart_after(change: impl FnOnce(&Path)) -> Result<(), String> {
    let folder = tempfile::tempdir().unwrap();
    for name in ["config.json", WEIGHTS] {
        fs::copy(fixture("llama").join(name), folder.path().join(name)).unwrap();
    }
    let mut options = CpuOptions::default();
    options.ranks = 2;
    let cpu = Cpu::new(Model::open(folder.path()).unwrap(), options).unwrap();
    let crash = "panic,rank=1,step=1".parse().unwrap();
    let engine = Engine::start(cpu, config(|config| config.faults = vec![crash])).unwrap();
    let logits = || {
        let mut request = Request::new(vec![1, 2, 3], 1);
        request.sampling.return_logits = true;
        engine.submit(request).unwrap().wait().map(|mut tokens| tokens.remove(0).logits.unwrap())
    };

    let before = logits().unwrap();
    change(&folder.path().join(WEIGHTS));
    let after = logits().map_err(|error| error.to_string())?;
    assert!(after == before, "the answer changed");
    assert_eq!(metric(&engine, "rank_restarts_total"), 1.0);
    Ok(())
}

#[track_caller]
fn assert_refused(change: impl FnOnce(&File)) {
    let error = restart_after(|path| change(&File::options().write(true).open(path).unwrap())).unwrap_err();
    assert!(error.contains("model.safetensors: the file has changed"), "{error}");
}

fn zero_the_second_half(file: &File) {
    let len = file.metadata().unwrap().len();
    file.write_all_at(&vec![0; len as usize / 2], len / 2).unwrap();
}

#[test]
fn an_overwritten_file_is_refused_even_with_its_old_length_and_time() {
    assert_refused(zero_the_second_half);
    assert_refused(|file| {
        let modified = file.metadata().unwrap().modified().unwrap();
        zero_the_second_half(file);
        file.set_modified(modified).unwrap();
    });
}

#[test]
fn a_truncated_file_is_refused() {
    assert_refused(|file| file.set_len(4096).unwrap());
}

#[test]
fn a_file_that_is_deleted_replaced_or_written_again_unchanged_gives_the_same_answers() {
    restart_after(|path| fs::remove_file(path).unwrap()).unwrap();
    restart_after(|path| fs::write(path, fs::read(path).unwrap()).unwrap()).unwrap();
    restart_after(|path| {
        let other = path.with_extension("new");
        fs::write(&other, "other weights").unwrap();
        fs::rename(other, path).unwrap();
    })
    .unwrap();
}
