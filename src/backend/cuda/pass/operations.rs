//! Enqueueing one step: the model's operations and their stamps, then the gather and the sampling.

use stepwatch_timing::{Activity, Phase};

use super::delta::{self, DeltaKernels};
use super::linear::{Norm, OutputRows};
use super::pools::Pools;
use super::runner::Runner;
use super::weights::{DeviceStore, Matrix, Mixture};
use super::workspace::{Shape, part_stride};
use crate::backend::cuda::clock::{Stamp, Stamps};
use crate::backend::cuda::collectives::Collectives;
use crate::backend::cuda::driver::{Argument, Buffer, Ptr, Result};
use crate::backend::cuda::group::GroupState;
use crate::model::{self, Attention, DeltaNet, Device};

/// Enqueues a step of `shape`, which reads whatever batch the workspace holds when it runs. Returns the timed
/// activities, reusing the allocation of `timed`.
pub fn enqueue_step(
    runner: &Runner,
    group: &GroupState,
    pools: &Pools,
    shape: Shape,
    timed: Vec<Activity>,
) -> Result<Vec<Activity>> {
    // An injected delay is a kernel of its own, which cannot run inside another.
    let delays = [Phase::DeltaGate, Phase::DeltaRecurrent, Phase::DeltaOut].map(|phase| runner.setup.delay(phase));
    let fuses_delta = shape.is_decode && delays.iter().all(|delay| delay.is_zero());
    let mut pass = Pass {
        runner,
        group,
        pools,
        shape,
        stamps: Stamps::new(&runner.work.times, group.progress_mark(runner.shard.rank), runner.setup.profile, timed),
        pending: None,
        fused_stamps: fuses_delta.then_some([Stamp::NONE; 3]),
        stream: 0,
    };
    model::decoder(&mut pass, &runner.weights, runner.shard.ranks)?;
    model::lm_head(&mut pass, &runner.weights)?;
    if shape.samples > 0 {
        pass.sample()?;
    }
    pass.start(None)?;
    pass.flush()?;
    Ok(pass.stamps.timed)
}

struct Pass<'a> {
    runner: &'a Runner,
    group: &'a GroupState,
    pools: &'a Pools,
    shape: Shape,
    stamps: Stamps<'a>,
    /// The start of a phase that no kernel has recorded yet.
    pending: Option<Stamp>,
    /// If DeltaNet is one kernel, the stamps of its first three operations, which wait for the fourth.
    fused_stamps: Option<[Stamp; 3]>,
    /// Which of the workspace's two `streams` holds the residual stream.
    stream: usize,
}

impl<'a> Pass<'a> {
    fn start(&mut self, activity: Option<Activity>) -> Result {
        self.flush()?;
        self.pending = Some(self.stamps.next(activity));
        Ok(())
    }

    fn stamp(&mut self) -> Stamp {
        self.pending.take().unwrap_or(Stamp::NONE)
    }

    fn flush(&mut self) -> Result {
        // SAFETY: a stamp points into buffers that outlive the rank's work.
        self.pending.take().map_or(Ok(()), |stamp| unsafe { self.runner.timer.record(stamp) })
    }

    /// The norm of every token, which also adds `branch` to the stream.
    fn norm(&mut self, weight: &Buffer<f32>) -> Norm {
        let work = &self.runner.work;
        let stream = work.streams[self.stream].ptr();
        self.stream = 1 - self.stream;
        Norm {
            stream,
            branch: work.branch.ptr(),
            weight: weight.ptr(),
            next_stream: work.streams[self.stream].ptr(),
            samples_of: Ptr::NULL,
            hidden: self.runner.shard.config.hidden as u32,
        }
    }

    /// A collective's kernels take no stamp, so one of ours goes before them.
    fn collectives(&mut self) -> Result<&'a dyn Collectives> {
        self.flush()?;
        Ok(self.group.collectives.as_deref().expect("there are several ranks"))
    }

    fn delta(&self, weights: &DeltaNet<DeviceStore>) -> (&'a DeltaKernels, delta::Layer) {
        let delta = self.runner.delta.as_ref().expect("the model has DeltaNet layers");
        let Pools { histories, states, .. } = self.pools;
        (delta, delta.layer(&self.runner.work, weights, histories.of(weights.index), states.of(weights.index)))
    }

    /// Launches operation `index` of DeltaNet, or keeps its stamp for the fused kernel.
    fn delta_operation(
        &mut self,
        index: usize,
        weights: &DeltaNet<DeviceStore>,
        launch: fn(&DeltaKernels, Shape, Stamp, &delta::Layer) -> Result,
    ) -> Result {
        let stamp = self.stamp();
        if let Some(stamps) = &mut self.fused_stamps {
            stamps[index] = stamp;
            return Ok(());
        }
        let (delta, layer) = self.delta(weights);
        launch(delta, self.shape, stamp, &layer)
    }

    fn sample(&mut self) -> Result {
        let Runner { shard, work, sampler, .. } = self.runner;
        let samples = self.shape.samples;
        if shard.ranks > 1 {
            self.start(Some(Activity::Gather))?;
            self.collectives()?.all_gather(shard.rank, &work.parts, samples * part_stride(shard))?;
        }
        self.start(Some(Activity::Logits))?;
        sampler.join_logits(work, samples, self.stamp(), shard)?;
        self.start(Some(Activity::Sample))?;
        sampler.sample(work, samples, self.stamp())
    }
}

impl Device<DeviceStore> for Pass<'_> {
    fn enter(&mut self, phase: Phase) -> Result {
        self.start(Some(phase.into()))?;
        let delay = self.runner.setup.delay(phase);
        if delay.is_zero() {
            return Ok(());
        }
        // SAFETY: a stamp points into buffers that outlive the rank's work.
        unsafe { self.runner.timer.spin(self.stamp(), delay) }
    }

    fn embed(&mut self, table: &Matrix) -> Result {
        let Runner { shard, work, sampler, embed, .. } = self.runner;
        let arguments: [&dyn Argument; _] = [
            &self.stamp(),
            &work.batch.ptr(),
            &self.group.marks[shard.rank].step_number(),
            &sampler.sampled_tokens.ptr(),
            &table.argument(),
            &shard.config.embedding_scale,
            &(shard.vocab_of(shard.rank).start as u32),
            &work.inputs.ptr(),
            &work.streams[self.stream].ptr(),
            &work.branch.ptr(),
        ];
        // SAFETY: the kernel accesses only the table and the batch, whose bounds `BatchPacker` has checked.
        unsafe { embed.launch([self.shape.tokens, 1, 1], &arguments) }
    }

    fn all_reduce(&mut self) -> Result {
        let Runner { shard, work, .. } = self.runner;
        self.collectives()?.all_reduce(shard.rank, &work.branch, self.shape.tokens * shard.config.hidden)
    }

    fn project(&mut self, norm: &Buffer<f32>, matrix: &Matrix) -> Result {
        let Runner { linear, work, .. } = self.runner;
        linear.project(
            work,
            self.shape.tokens,
            self.stamp(),
            self.norm(norm),
            matrix,
            OutputRows::of(matrix, &work.projected),
        )
    }

    fn project_gated(&mut self, norm: &Buffer<f32>, gate_and_up: &Matrix) -> Result {
        let Runner { linear, work, .. } = self.runner;
        linear.project_gated(work, self.shape.tokens, self.stamp(), self.norm(norm), gate_and_up)
    }

    fn project_back(&mut self, matrix: &Matrix) -> Result {
        self.runner.linear.project_back(&self.runner.work, self.shape.tokens, matrix)
    }

    fn mix_experts(&mut self, norm: &Buffer<f32>, mixture: &Mixture) -> Result {
        let Runner { linear, work, experts, .. } = self.runner;
        linear.norm(work, self.shape.tokens, self.stamp(), self.norm(norm))?;
        experts.as_ref().expect("the model has experts").enqueue(work, self.shape.tokens, mixture)
    }

    fn attend(&mut self, layer: &Attention<DeviceStore>) -> Result {
        self.runner.attention.enqueue(&self.runner.work, self.shape, layer, self.pools.kv.of(layer.index))
    }

    fn delta_conv(&mut self, layer: &DeltaNet<DeviceStore>) -> Result {
        self.delta_operation(0, layer, DeltaKernels::conv)
    }

    fn delta_gate(&mut self, layer: &DeltaNet<DeviceStore>) -> Result {
        self.delta_operation(1, layer, DeltaKernels::gate)
    }

    fn delta_recur(&mut self, layer: &DeltaNet<DeviceStore>) -> Result {
        self.delta_operation(2, layer, DeltaKernels::recur)
    }

    fn delta_norm(&mut self, weights: &DeltaNet<DeviceStore>) -> Result {
        let out = self.stamp();
        let (delta, layer) = self.delta(weights);
        match self.fused_stamps {
            Some([conv, gate, recurrent]) => {
                delta.decode(&self.runner.work, self.shape, [conv, gate, recurrent, out], &layer)
            }
            None => delta.norm(&self.runner.work, self.shape, out, &layer),
        }
    }

    fn head(&mut self, norm: &Buffer<f32>, head: &Matrix) -> Result {
        let Runner { linear, work, .. } = self.runner;
        let samples = self.shape.samples;
        if samples == 0 {
            return Ok(());
        }
        let norm = Norm { next_stream: Ptr::NULL, samples_of: work.batch.ptr(), ..self.norm(norm) };
        linear.project(work, samples, self.stamp(), norm, head, self.runner.own_part(samples))
    }
}
