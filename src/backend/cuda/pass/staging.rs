//! Host memory for a step in flight: its input, and the room for its results.

use cudarc::driver::CudaEvent;
use stepwatch_timing::{Activity, Timeline};

use super::batch::{Packed, SampledToken};
use super::runner::Runner;
use crate::backend::cuda::clock;
use crate::backend::cuda::driver::{Buffer, FREE_THE_CARD, Gpu, Pinned, Result};
use crate::backend::{Sampled, Step};
use crate::config_error::Advice;

/// The pinned buffer holds any ordinary batch. A larger one is copied from pageable memory, for which the driver may
/// wait until the previous step has ended.
const PINNED_WORDS: usize = 1 << 20;
const FIRST_ADJUSTMENT_WORDS: usize = 1 << 16;

/// Between [`upload`](Self::upload) and [`is_done`](Self::is_done), the device reads and writes its
/// memory. The pinned fields come first, since dropping them waits for that.
pub struct Staging {
    staged: Pinned<u32>,
    times: Pinned<u64>,
    /// Empty on ranks whose results are ignored, like `logits`.
    sampled_tokens: Pinned<SampledToken>,
    logits: Pinned<f32>,
    /// Only the last buffer is in use. Smaller ones are kept, because freeing them would synchronise the device.
    adjustments: Vec<Buffer<u32>>,
    pub packed: Packed,
    pub timed: Vec<Activity>,
    done: CudaEvent,
    vocab: usize,
    gpu: Gpu,
}

impl Staging {
    pub fn new(runner: &Runner) -> Result<Self> {
        let Runner { gpu, work, limits, .. } = runner;
        let rows = if runner.shard.rank == 0 { limits.rows } else { 0 };
        Ok(Self {
            staged: Pinned::new(gpu, PINNED_WORDS)?,
            times: Pinned::new(gpu, work.times.len())?,
            sampled_tokens: Pinned::new(gpu, rows)?,
            logits: Pinned::new(gpu, rows * limits.vocab)?,
            adjustments: vec![Buffer::new(gpu, FIRST_ADJUSTMENT_WORDS, FREE_THE_CARD)?],
            packed: Packed::default(),
            timed: Vec::with_capacity(work.times.len()),
            done: gpu.context().new_event(None)?,
            vocab: limits.vocab,
            gpu: gpu.clone(),
        })
    }

    /// Enqueues the copy of `packed` to the device.
    ///
    /// # Safety
    /// Until the step is done, only `timed`, `download` and `is_done` may be used.
    pub unsafe fn upload(&mut self, runner: &Runner) -> Result {
        let needed = self.packed.adjustments.len();
        if self.adjustments.iter().all(|buffer| buffer.len() < needed) {
            let advice = "there is no room for the step's logit biases and penalties; lower memory_fraction";
            self.adjustments.push(Buffer::new(
                &self.gpu,
                needed.next_power_of_two(),
                Advice::new(advice, &["memory_fraction"]),
            )?);
        }
        let adjustments = self.adjustments.last().expect("there is one from the start");
        self.packed.point_at(adjustments.ptr());

        let mut room = &mut self.staged[..];
        for (buffer, words) in [(&runner.work.batch, &self.packed.batch), (adjustments, &self.packed.adjustments)] {
            let source = match room.split_off_mut(..words.len()) {
                Some([]) => continue,
                Some(staged) => {
                    staged.copy_from_slice(words);
                    &*staged
                }
                None => words,
            };
            // SAFETY: the caller leaves the source alone.
            unsafe { buffer.start_write(0, source) }?;
        }
        Ok(())
    }

    /// Enqueues the copies of the results.
    ///
    /// # Safety
    /// Until the step is done, only `is_done` may be used.
    pub unsafe fn download(&mut self, runner: &Runner, step: &Step) -> Result {
        let Runner { work, sampler, .. } = runner;
        let samples = step.samples().take(self.sampled_tokens.len());
        // SAFETY: the caller leaves the destinations alone.
        unsafe {
            work.times.start_read(0, &mut self.times[..=self.timed.len()])?;
            if let count @ 1.. = samples.clone().count() {
                sampler.sampled_tokens.start_read(0, &mut self.sampled_tokens[..count])?;
            }
            for (index, _) in samples.enumerate().filter(|(_, (_, sample))| sample.options.return_logits) {
                sampler.logits.start_read(index * self.vocab, &mut self.logits[index * self.vocab..][..self.vocab])?;
            }
        }
        Ok(self.done.record(&self.gpu.stream)?)
    }

    pub fn is_done(&self) -> Result<bool> {
        Ok(self.done.try_is_complete()?)
    }

    pub fn results(&self, step: &Step, timeline: &mut Timeline) -> Vec<Sampled> {
        clock::add_spans(timeline, &self.timed, &self.times);
        let answers = self.sampled_tokens.iter().zip(self.logits.chunks(self.vocab));
        let results = step.samples().zip(answers).map(|((_, sample), (token, logits))| Sampled {
            logits: sample.options.return_logits.then(|| logits.to_vec()),
            ..token.sampled(&sample.options, self.vocab)
        });
        results.collect()
    }
}
