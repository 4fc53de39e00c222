//! Large buffers, and sharing one among tasks that each write their own part.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};

use bytemuck::Pod;
use memmap2::MmapMut;

use crate::backend::BackendError;
use crate::config_error::{Advice, ConfigError};

/// Zeroed, page-aligned memory that costs nothing until it is written.
pub struct Buffer<T> {
    map: MmapMut,
    entries: PhantomData<T>,
}

impl<T: Pod> Buffer<T> {
    /// `purpose` ends the error message "cannot reserve N GB for".
    pub fn new(len: usize, purpose: Advice) -> Result<Self, BackendError> {
        let bytes = len.saturating_mul(size_of::<T>());
        let map = MmapMut::map_anon(bytes).map_err(|cause| {
            let message = format!("cannot reserve {:.1} GB for {}: {cause}", bytes as f64 / 1e9, purpose.text);
            ConfigError::new(purpose.fields, message)
        })?;
        Ok(Self { map, entries: PhantomData })
    }

    /// Asks for huge pages, so that streaming through the buffer does not miss the TLB every 4 KiB.
    pub fn with_huge_pages(self) -> Self {
        #[cfg(target_os = "linux")]
        let _ = self.map.advise(memmap2::Advice::HugePage);
        self
    }
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.map)
    }
}

impl<T: Pod> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.map)
    }
}

/// A borrowed table whose rows, or parts of rows, parallel tasks take for themselves. Every access
/// is checked against the bounds; that the parts are apart is the caller's promise.
pub struct DisjointRows<'a, T> {
    start: *mut T,
    rows: usize,
    width: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it hands out only the references that its callers promise not to alias.
unsafe impl<T: Send + Sync> Sync for DisjointRows<'_, T> {}

impl<'a, T> DisjointRows<'a, T> {
    pub fn new(table: &'a mut [T], width: usize) -> Self {
        Self { start: table.as_mut_ptr(), rows: table.len() / width, width, borrow: PhantomData }
    }

    /// # Safety
    /// No other reference to these entries may be in use while the result is.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "the caller promises exclusive access")]
    pub unsafe fn part(&self, row: usize, columns: Range<usize>) -> &mut [T] {
        // SAFETY: `locate` checks the bounds, and the caller rules out aliasing.
        unsafe { &mut *self.locate(row, columns) }
    }

    /// # Safety
    /// As for [`part`](Self::part).
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "the caller promises exclusive access")]
    pub unsafe fn row(&self, row: usize) -> &mut [T] {
        // SAFETY: the caller makes the same promise.
        unsafe { self.part(row, 0..self.width) }
    }

    /// # Safety
    /// Nobody may write these entries while the result is in use.
    #[inline(always)]
    pub unsafe fn read(&self, row: usize, columns: Range<usize>) -> &[T] {
        // SAFETY: `locate` checks the bounds, and the caller rules out writers.
        unsafe { &*self.locate(row, columns) }
    }

    #[inline(always)]
    fn locate(&self, row: usize, columns: Range<usize>) -> *mut [T] {
        assert!(row < self.rows && columns.start <= columns.end && columns.end <= self.width);
        std::ptr::slice_from_raw_parts_mut(self.start.wrapping_add(row * self.width + columns.start), columns.len())
    }
}

/// The `index`th run of `len` entries.
#[inline(always)]
pub fn nth(index: usize, len: usize) -> Range<usize> {
    index * len..(index + 1) * len
}

/// `len` entries from `start`.
#[inline(always)]
pub fn range_at(start: usize, len: usize) -> Range<usize> {
    start..start + len
}
