//! The start of a GGUF file: its keys, and where its tensors are.
//!
//! Every count is checked against a limit and the file's length before it costs memory.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Read};

use super::blocks::TensorType;
use crate::model::weight_file::TRUNCATED;

/// The largest vocabularies take about 15 MB, in under a million entries.
const MAX_HEADER_BYTES: u64 = 64 << 20;
const MAX_ENTRIES: u64 = 1 << 21;
const MAX_KEYS: u64 = 1 << 12;
const MAX_TENSORS: u64 = 1 << 16;
const MAX_RANK: u64 = 4;
const DEFAULT_ALIGNMENT: i64 = 32;

const STRING: u32 = 8;
const ARRAY: u32 = 9;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Value {
    Integer(i64),
    Float(f64),
    Flag(bool),
    Text(String),
    List(Vec<Value>),
}

#[derive(Clone, Debug)]
pub(super) struct TensorEntry {
    /// The slowest dimension first, as in transformers.
    pub shape: Vec<usize>,
    pub kind: TensorType,
    /// From the start of the file.
    pub offset: u64,
}

#[derive(Debug)]
pub(super) struct Header {
    pub keys: HashMap<String, Value>,
    /// They all lie inside the file.
    pub tensors: Vec<(String, TensorEntry)>,
}

struct Reader<R> {
    bytes: R,
    position: u64,
    file_len: u64,
    entries_left: u64,
}

impl Header {
    pub fn read(bytes: impl Read, file_len: u64) -> Result<Self, String> {
        let mut reader = Reader { bytes, position: 0, file_len, entries_left: MAX_ENTRIES };
        if reader.array()? != *b"GGUF" {
            return Err(
                "this is not a GGUF file; give one, or the folder that holds config.json and the safetensors files"
                    .into(),
            );
        }
        match reader.u32()? {
            2 | 3 => {}
            version if version.swap_bytes() <= 3 => {
                return Err("it is big-endian; use a little-endian GGUF file".into());
            }
            version => return Err(format!("GGUF version {version} is not supported; 2 and 3 are")),
        }
        let tensor_count = within(reader.u64()?, MAX_TENSORS, "tensors")?;
        let mut keys = HashMap::new();
        for _ in 0..within(reader.u64()?, MAX_KEYS, "keys")? {
            let name = reader.text()?;
            let kind = reader.u32()?;
            keys.insert(name, if kind == ARRAY { reader.list()? } else { reader.scalar(kind)? });
        }
        let mut tensors = (0..tensor_count).map(|_| reader.tensor()).collect::<Result<Vec<_>, _>>()?;

        let alignment = match keys.get("general.alignment").unwrap_or(&Value::Integer(DEFAULT_ALIGNMENT)) {
            &Value::Integer(alignment @ 1..=0x10000) => alignment as u64,
            _ => return Err(damaged("general.alignment is no small number")),
        };
        let data_start = reader.position.next_multiple_of(alignment);
        let mut data_left = file_len.saturating_sub(data_start);
        for (name, tensor) in &mut tensors {
            let len = tensor
                .kind
                .bytes(&tensor.shape)
                .ok_or_else(|| damaged(&format!("tensor {name:?} has shape {:?}", tensor.shape)))?;
            tensor.offset = tensor.offset.saturating_add(data_start);
            // Tensors that shared their bytes would take more memory than the file has.
            let rest = data_left.checked_sub(len).filter(|_| tensor.offset.saturating_add(len) <= file_len);
            data_left = rest.ok_or(TRUNCATED)?;
        }
        Ok(Self { keys, tensors })
    }
}

fn damaged(cause: &str) -> String {
    format!("not a valid GGUF file: {cause}")
}

fn within(count: u64, max: u64, what: &str) -> Result<u64, String> {
    if count <= max { Ok(count) } else { Err(damaged(&format!("it claims {count} {what}, where {max} is the limit"))) }
}

impl<R: Read> Reader<R> {
    fn claim(&mut self, len: u64) -> Result<(), String> {
        self.position = within(self.position.saturating_add(len), MAX_HEADER_BYTES, "bytes of header")?;
        if self.position <= self.file_len { Ok(()) } else { Err(TRUNCATED.into()) }
    }

    fn fill(&mut self, out: &mut [u8]) -> Result<(), String> {
        let describe = |cause: io::Error| {
            if cause.kind() == ErrorKind::UnexpectedEof { TRUNCATED.into() } else { cause.to_string() }
        };
        self.bytes.read_exact(out).map_err(describe)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], String> {
        let mut bytes = [0; N];
        self.claim(N as u64)?;
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn u32(&mut self) -> Result<u32, String> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64, String> {
        self.array().map(u64::from_le_bytes)
    }

    fn text(&mut self) -> Result<String, String> {
        let len = self.u64()?;
        self.claim(len)?;
        let mut bytes = vec![0; len as usize];
        self.fill(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    fn scalar(&mut self, kind: u32) -> Result<Value, String> {
        Ok(match kind {
            0 => Value::Integer(u8::from_le_bytes(self.array()?).into()),
            1 => Value::Integer(i8::from_le_bytes(self.array()?).into()),
            2 => Value::Integer(u16::from_le_bytes(self.array()?).into()),
            3 => Value::Integer(i16::from_le_bytes(self.array()?).into()),
            4 => Value::Integer(self.u32()?.into()),
            5 => Value::Integer(i32::from_le_bytes(self.array()?).into()),
            6 => Value::Float(f32::from_le_bytes(self.array()?).into()),
            7 => Value::Flag(self.array()? != [0]),
            STRING => Value::Text(self.text()?),
            10 => Value::Integer(self.u64()?.try_into().unwrap_or(i64::MAX)),
            11 => Value::Integer(i64::from_le_bytes(self.array()?)),
            12 => Value::Float(f64::from_le_bytes(self.array()?)),
            other => return Err(damaged(&format!("a value has the type {other}"))),
        })
    }

    fn list(&mut self) -> Result<Value, String> {
        let kind = self.u32()?;
        let count = within(self.u64()?, self.entries_left, "more entries of lists")?;
        self.entries_left -= count;
        (0..count).map(|_| self.scalar(kind)).collect::<Result<_, _>>().map(Value::List)
    }

    fn tensor(&mut self) -> Result<(String, TensorEntry), String> {
        let name = self.text()?;
        let rank = within(self.u32()?.into(), MAX_RANK, "dimensions")?;
        let mut shape = (0..rank).map(|_| self.u64().map(|len| len as usize)).collect::<Result<Vec<_>, _>>()?;
        shape.reverse();
        let kind = TensorType::of(self.u32()?).map_err(|cause| format!("tensor {name:.80?} is {cause}"))?;
        Ok((name, TensorEntry { shape, kind, offset: self.u64()? }))
    }
}
