//! From samples to FACT's inputs. Every draw is keyed by seed, step, slot and purpose, and never by rank.

use burn::tensor::{Device, Tensor, TensorData};
use lockstep_dataset::{HORIZON, Random, Sample, TOUCH_FRAMES};
use lockstep_models::fact::{Batch, FactConfig, ForceBatch, Observation};
use lockstep_models::tensor;

use super::FactFamily;
use crate::family::MicroBatch;

impl FactFamily {
    pub(super) fn training_batch(&self, batch: &MicroBatch, device: &Device) -> Batch {
        let (model, samples) = (&self.config.model, batch.samples);
        let FactConfig { blocks, width, .. } = *model;
        let (per_block, flow) = ([samples.len(), blocks], [samples.len(), blocks, 2, HORIZON, width]);
        let draw = |purpose: &str, each: usize, draw: &dyn Fn(&mut Random) -> f32| -> Vec<f32> {
            let of_slot = |slot: usize| {
                let mut random = Random::new(self.config.seed, batch.step, slot as u64, purpose);
                (0..each).map(move |_| draw(&mut random))
            };
            (batch.first_slot..batch.first_slot + samples.len()).flat_map(of_slot).collect()
        };
        let noise = |purpose, chunks: usize| draw(purpose, blocks * chunks * HORIZON * width, &Random::normal);

        let force = model.use_force.then(|| {
            let refinement = draw("delay", blocks, &|random| random.below(model.offsets().len() as u64) as f32);
            let offset =
                |sample: usize, block: usize| refinement[sample * blocks + block] as usize * model.refine_every;
            let kept = |random: &mut Random| f32::from(random.uniform() >= model.tactile_dropout as f32);
            let indices = TensorData::new(refinement.iter().map(|&index| index as i32).collect(), [refinement.len()]);
            ForceBatch {
                tactile: self.touch(samples, offset, device),
                refinement: Tensor::from_data(indices, device),
                keep: tensor(draw("tactile dropout", blocks, &kept), per_block, device),
                tau: tensor(draw("force tau", blocks, &|r| model.tau_split as f32 * noise_level(r)), per_block, device),
                noise: tensor(noise("force noise", 1), [samples.len(), blocks, HORIZON, width], device),
                memory_noise: tensor(noise("memory noise", 2), flow, device),
            }
        });
        let real = samples.iter().flat_map(|sample| first_ones(sample.real_blocks, blocks));
        Batch {
            observation: self.observation(samples, device),
            target: tensor(joined(samples, |sample| &sample.target), flow, device),
            block_mask: tensor(real.collect(), per_block, device),
            tau: tensor(draw("tau", blocks, &noise_level), per_block, device),
            noise: tensor(noise("noise", 2), flow, device),
            force,
        }
    }

    pub(super) fn observation(&self, samples: &[Sample], device: &Device) -> Observation {
        let FactConfig { latent: [channels, height, breadth], width, .. } = self.config.model;
        let (count, blocks, robot) = (samples.len(), samples[0].state.len() / width, self.dataset.robot());
        let mask = |real| tensor(first_ones(real, width).collect::<Vec<_>>().repeat(count), [count, width], device);
        Observation {
            latent: tensor(joined(samples, |s| &s.latent), [count, blocks, channels, height, breadth], device),
            state: tensor(joined(samples, |sample| &sample.state), [count, blocks, width], device),
            action_mask: mask(robot.action_names.len()),
            state_mask: mask(robot.state_names.len()),
            text: None,
        }
    }

    /// For each sample and block, the window of touch that ends `offset(sample, block)` frames after the anchor.
    pub(super) fn touch(
        &self,
        samples: &[Sample],
        offset: impl Fn(usize, usize) -> usize,
        device: &Device,
    ) -> Tensor<5> {
        let FactConfig { fingers, tactile_channels, tactile_frames, .. } = self.config.model;
        let frame = fingers * tactile_channels;
        let (blocks, mut windows) = (samples[0].touch.len() / (TOUCH_FRAMES * frame), Vec::new());
        for (index, sample) in samples.iter().enumerate() {
            for (block, frames) in sample.touch.chunks_exact(TOUCH_FRAMES * frame).enumerate() {
                let end = HORIZON + offset(index, block);
                windows.extend_from_slice(&frames[(end - tactile_frames) * frame..end * frame]);
            }
        }
        tensor(windows, [samples.len(), blocks, tactile_frames, fingers, tactile_channels], device)
    }
}

/// Beta(1.5, 1) by the inverse of its distribution function, kept away from 0.
fn noise_level(random: &mut Random) -> f32 {
    0.001 + 0.999 * libm::powf(random.uniform(), 2.0 / 3.0)
}

fn first_ones(ones: usize, length: usize) -> impl Iterator<Item = f32> {
    (0..length).map(move |index| f32::from(index < ones))
}

fn joined(samples: &[Sample], field: impl Fn(&Sample) -> &[f32]) -> Vec<f32> {
    samples.iter().map(field).collect::<Vec<_>>().concat()
}

#[cfg(test)]
mod tests {
    use lockstep_dataset::{Loader, LoaderConfig, SynthOptions, synth};
    use lockstep_models::values;

    use super::*;
    use crate::ConfigSource;

    fn mean(values: &[f32]) -> f32 {
        values.iter().sum::<f32>() / values.len() as f32
    }

    #[test]
    fn draws_have_the_methods_distributions_and_touch_ends_at_its_delay() {
        let folder = tempfile::tempdir().unwrap();
        let options = SynthOptions { episodes: 1, seed: 0, holdout: None, stride: 4 };
        let dataset = synth(folder.path().to_str().unwrap(), &options, &|_, _| {}).unwrap();
        let config = ConfigSource::read("fact_tiny", &[]).unwrap().resolve_for(&dataset).unwrap();
        let loading = LoaderConfig { seed: 0, global_batch: 256, slots: 0..256, first_step: 0, blocks: 4, width: 64 };
        let samples = Loader::start(&dataset, loading).unwrap().next_batch().unwrap();
        let batch = MicroBatch { samples: &samples, step: 1, first_slot: 0 };
        let batch = FactFamily::new(&config, &dataset).training_batch(&batch, &Device::flex());
        let force = batch.force.unwrap();

        assert!((mean(&values(batch.tau)) - 0.6).abs() < 0.03);
        assert!((mean(&values(force.tau)) - 0.24).abs() < 0.012);
        assert!((mean(&values(force.keep)) - 0.9).abs() < 0.03);
        assert!((mean(&values(batch.noise.clone().square())) - 1.0).abs() < 0.01);
        assert!(mean(&values(batch.noise * force.memory_noise)).abs() < 0.01);

        let (delays, windows) = (values(force.refinement.float()), values(force.tactile));
        assert!((mean(&delays) - 1.5).abs() < 0.12);
        let blocks = samples.iter().flat_map(|sample| sample.touch.chunks_exact(TOUCH_FRAMES * 60));
        for ((block, window), delay) in blocks.zip(windows.chunks_exact(16 * 60)).zip(delays) {
            // Frame 15 of a block is its anchor.
            assert_eq!(window[15 * 60..], block[(15 + 4 * delay as usize) * 60..][..60]);
        }
    }
}
