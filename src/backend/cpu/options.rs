//! What a user can choose about the CPU backend.

use std::fmt;
use std::str::FromStr;

#[cfg(target_arch = "x86_64")]
use super::simd::{Avx2, Avx512, Avx512Bf16};
use crate::model::Model;

/// How a model runs on the CPU. Start from the default and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CpuOptions {
    /// How many ranks share the model. Default 1.
    pub ranks: usize,
    /// Threads for each rank. By default the ranks divide the available cores.
    pub threads: Option<usize>,
    /// What activations and caches are kept as.
    pub precision: Precision,
    /// What the matrices are rounded to as they load, unless they are quantized already. By default they keep every bit.
    pub quantize: Option<Quantize>,
    /// The kernel family. By default the fastest that this processor can run.
    pub kernels: Option<Kernels>,
    /// Where drafts come from. They change no token of an answer.
    pub speculate: Speculate,
    /// A smaller model with the same vocabulary, to draft with when `speculate` is [`Speculate::Auto`].
    pub draft_model: Option<Model>,
}

impl Default for CpuOptions {
    fn default() -> Self {
        Self {
            ranks: 1,
            threads: None,
            precision: Precision::Bf16,
            quantize: None,
            kernels: None,
            speculate: Speculate::Auto,
            draft_model: None,
        }
    }
}

/// What activations and caches are kept as.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// Keys and values are rounded to bf16, and so are a product's inputs where that is faster.
    #[default]
    Bf16,
    /// Nothing is rounded to bf16: the mode that is held to exact references.
    F32,
}

/// Narrower weights, which are quicker to read. A product's inputs are then rounded to 8 bits too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Quantize {
    /// 8.5 bits a weight.
    Int8,
    /// 4.5 bits a weight, and 6.5 for those that matter most.
    Int4,
}

/// Which drafters propose tokens for a decode step to verify. The scheduler uses them only while that pays.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Speculate {
    /// Lookup, and beside it the draft model if one is given, or else the model's draft head if it has one.
    #[default]
    Auto,
    /// None.
    Off,
    /// What followed the last time that a request's tokens ended as they do now.
    Lookup,
    /// Qwen3.5's draft head.
    Mtp,
}

/// A family of kernels. Within one, an answer does not depend on the batch or the threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kernels {
    /// AVX-512 with its bf16 dot product.
    Avx512Bf16,
    /// AVX-512.
    Avx512,
    /// AVX2 with FMA.
    Avx2,
    /// Any processor.
    Portable,
}

impl Kernels {
    const ALL: [Self; 4] = [Self::Avx512Bf16, Self::Avx512, Self::Avx2, Self::Portable];

    /// The families that this processor can run.
    pub fn available() -> Vec<Self> {
        Self::ALL.into_iter().filter(|kernels| kernels.is_available()).collect()
    }

    /// The family expected to be fastest here.
    pub(super) fn best() -> Self {
        let suits = |&kernels: &Self| kernels.is_available() && (kernels != Self::Avx512Bf16 || is_bf16_dot_faster());
        Self::ALL.into_iter().find(suits).unwrap_or(Self::Portable)
    }

    pub(super) fn is_available(self) -> bool {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bf16 => Avx512Bf16::detect().is_some(),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => Avx512::detect().is_some(),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => Avx2::detect().is_some(),
            other => other == Self::Portable,
        }
    }
}

/// The bf16 dot product doubles the arithmetic rate on AMD's cores, but Intel's recent ones issue
/// it so slowly that two plain multiply-adds are faster.
fn is_bf16_dot_faster() -> bool {
    #[cfg(target_arch = "x86_64")]
    return std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() != *b"Genu";
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// A name that is not one of an option's values.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{given:?} is not one of {known}")]
pub struct UnknownName {
    given: String,
    known: String,
}

macro_rules! named {
    ($type:ty { $($variant:ident = $name:literal),* }) => {
        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$variant => $name),* })
            }
        }

        impl FromStr for $type {
            type Err = UnknownName;

            fn from_str(name: &str) -> Result<Self, UnknownName> {
                match name.trim().to_ascii_lowercase().as_str() {
                    $($name => Ok(Self::$variant),)*
                    _ => Err(UnknownName { given: name.to_owned(), known: [$($name),*].join(", ") }),
                }
            }
        }
    };
}

named!(Precision { Bf16 = "bf16", F32 = "f32" });
named!(Quantize { Int8 = "int8", Int4 = "int4" });
named!(Speculate { Auto = "auto", Off = "off", Lookup = "lookup", Mtp = "mtp" });
named!(Kernels { Avx512Bf16 = "avx512-bf16", Avx512 = "avx512", Avx2 = "avx2", Portable = "portable" });
