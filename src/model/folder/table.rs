//! The headers of safetensors files.

use std::collections::HashMap;
use std::fmt::Display;
use std::io::Read;
use std::path::PathBuf;
use std::sync::Arc;

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::model::encoding::FloatKind;
use crate::model::files::ModelError;
use crate::model::tensor::Place;
use crate::model::weight_file::{FileReader, TRUNCATED, WeightFile};

/// The limit of the safetensors format.
const MAX_HEADER_BYTES: u64 = 100_000_000;

#[derive(Debug)]
pub(super) struct Table {
    /// The file that should have named a tensor that turns out to be missing.
    pub listing: PathBuf,
    pub files: Vec<Arc<WeightFile>>,
    /// Where each file's data starts.
    data_starts: Vec<u64>,
    /// Each tensor by name, with the index of its file.
    tensors: HashMap<String, (usize, TensorInfo)>,
}

/// A tensor that lies inside its file.
pub(super) struct Entry<'a> {
    pub name: &'a str,
    pub dtype: Dtype,
    pub shape: &'a [usize],
    pub place: Place,
}

impl Table {
    pub fn open(listing: PathBuf, paths: impl Iterator<Item = PathBuf>) -> Result<Self, ModelError> {
        let mut table = Self { listing, files: Vec::new(), data_starts: Vec::new(), tensors: HashMap::new() };
        for path in paths {
            let file = WeightFile::open(&path)?;
            let (header, data_start) = read_header(&file)?;
            let index = table.files.len();
            table.tensors.extend(header.tensors().into_iter().map(|(name, info)| (name, (index, info.clone()))));
            table.data_starts.push(data_start);
            table.files.push(Arc::new(file));
        }
        Ok(table)
    }

    pub fn names(&self) -> &HashMap<String, impl Sized> {
        &self.tensors
    }

    pub fn find(&self, files: &[Arc<FileReader>], name: &str) -> Option<Entry<'_>> {
        let (name, (file, info)) = self.tensors.get_key_value(name)?;
        let place =
            Place { file: Arc::clone(&files[*file]), offset: self.data_starts[*file] + info.data_offsets.0 as u64 };
        Some(Entry { name, dtype: info.dtype, shape: &info.shape, place })
    }
}

fn read_header(file: &WeightFile) -> Result<(Metadata, u64), ModelError> {
    let invalid = |cause: &dyn Display| file.error(format!("not a valid safetensors file: {cause}"));
    let mut reader = file.start();
    let mut len = [0; size_of::<u64>()];
    reader.read_exact(&mut len).map_err(|_| file.error(TRUNCATED))?;
    let header_len = u64::from_le_bytes(len);
    if header_len > MAX_HEADER_BYTES {
        return Err(invalid(&"header too large"));
    }
    let data_start = len.len() as u64 + header_len;
    let data_len = file.len().checked_sub(data_start).ok_or_else(|| file.error(TRUNCATED))?;

    let mut header = vec![0; header_len as usize];
    reader.read_exact(&mut header).map_err(|cause| file.error(cause))?;
    let tensors: Metadata = serde_json::from_slice(&header).map_err(|cause| invalid(&cause))?;
    if tensors.data_len() as u64 != data_len {
        return Err(file.error(TRUNCATED));
    }
    Ok((tensors, data_start))
}

impl Entry<'_> {
    pub fn error(&self, cause: impl Display) -> ModelError {
        self.place.file.error(format!("tensor {} {cause}", self.name))
    }

    pub fn float_kind(&self) -> Result<FloatKind, ModelError> {
        match self.dtype {
            Dtype::BF16 => Ok(FloatKind::Bf16),
            Dtype::F16 => Ok(FloatKind::F16),
            Dtype::F32 => Ok(FloatKind::F32),
            other => Err(self.error(format!(
                "is {other:?}, and config.json names no quantization that has it; give the model's bf16, FP8 or GGUF release"
            ))),
        }
    }

    pub fn check_shape(&self, shape: &[usize]) -> Result<(), ModelError> {
        if self.shape == shape {
            return Ok(());
        }
        Err(self.error(format!("has shape {:?}, but config.json implies {shape:?}", self.shape)))
    }
}
