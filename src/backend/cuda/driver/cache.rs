//! Keeping compiled kernels: in memory for the other ranks, and on disk for the next start.

use std::collections::BTreeMap;
use std::hash::Hash;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};
use std::{env, fs, io};

use super::library::Result;
use crate::random::stable_hash;
use crate::sync::lock;

pub fn default_cache() -> Option<PathBuf> {
    let chosen = env::var_os("XDG_CACHE_HOME").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    Some(chosen.or_else(|| Some(env::home_dir()?.join(".cache")))?.join("stepwatch/kernels"))
}

type Compiled = Result<Arc<[u8]>>;

/// The first thread to ask for `key` compiles, unless `folder` has the result, and the others wait for it.
pub fn cached(key: impl Hash, folder: Option<&Path>, compile: impl FnOnce() -> Result<Vec<u8>>) -> Compiled {
    static KNOWN: Mutex<BTreeMap<u64, Arc<OnceLock<Compiled>>>> = Mutex::new(BTreeMap::new());
    let key = stable_hash(key);
    let entry = Arc::clone(lock(&KNOWN).entry(key).or_default());
    let load = || match folder {
        Some(folder) => from_file(&folder.join(format!("{key:016x}.cubin")), compile),
        None => compile(),
    };
    entry.get_or_init(|| load().map(Arc::from)).clone()
}

/// A file ends with a hash of the rest: the driver is given no length, and would read past the end
/// of a truncated one.
fn from_file(path: &Path, compile: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    if let Some((cubin, sum)) = fs::read(path).unwrap_or_default().split_last_chunk()
        && stable_hash(cubin) == u64::from_le_bytes(*sum)
    {
        return Ok(cubin.to_vec());
    }
    let cubin = compile()?;
    if let Err(error) = save(path, &cubin) {
        tracing::warn!(path = %path.display(), %error, "cannot keep the compiled kernels");
    }
    Ok(cubin)
}

fn save(path: &Path, cubin: &[u8]) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::write(path, [cubin, &stable_hash(cubin).to_le_bytes()].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernels_are_compiled_once_unless_their_file_is_damaged() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/kernels.cubin");
        let load = |fresh: &[u8]| from_file(&path, || Ok(fresh.to_vec())).unwrap();
        assert_eq!(load(b"the first cubin"), b"the first cubin");
        assert_eq!(load(b"the second cubin"), b"the first cubin");
        fs::write(&path, &fs::read(&path).unwrap()[..12]).unwrap();
        assert_eq!(load(b"the third cubin"), b"the third cubin");
    }

    #[test]
    fn a_cache_that_cannot_be_written_costs_one_compilation() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let load = |fresh| cached("a test's key", Some(file.path()), || Ok(vec![fresh])).unwrap();
        assert_eq!(*load(7), [7]);
        assert_eq!(*load(8), [7]);
    }
}
