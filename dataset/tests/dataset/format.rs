//! A dataset that format 1 wrote must keep its meaning. Never write this fixture again; a new format gets a new one.
//!
//! It is `Recording::with_poses_and_touch(&[40, 6])` with two cameras, imported with stride 8 and episode 1 held out.

use lockstep_dataset::{Dataset, Sample};

use crate::{assert_close, batches, one_rank};

fn fixture() -> Dataset {
    Dataset::open(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1")).unwrap()
}

/// Weighted, so that values in the wrong place change it.
fn sums(sample: &Sample) -> [f32; 4] {
    let weighted = |(index, &value): (usize, &f32)| f64::from(value) * (1 + index % 7) as f64;
    [&sample.latent, &sample.state, &sample.target, &sample.touch]
        .map(|values| values.iter().enumerate().map(weighted).sum::<f64>() as f32)
}

#[test]
fn format_1_keeps_its_fingerprint() {
    assert_eq!(fixture().fingerprint(), "053849da0d6c18b7b261e73e9497d9764cc5548123b3e09a13a6fe037de8901a");
    fixture().verify(&|_, _| {}).unwrap();
}

#[test]
fn format_1_keeps_its_order_and_values() {
    let samples = batches(&fixture(), one_rank(2), 5).unwrap().concat();
    assert_eq!(samples.iter().map(|sample| sample.frame).collect::<Vec<_>>(), [16, 8, 32, 24, 0, 8, 0, 24, 16, 32]);
    assert_close(&sums(&samples[2]), &[-22405.19, 108.343, 5290.588, 3654.948], 0.01);
    assert_close(&sums(&samples[4]), &[-75262.65, -102.623, 3123.917, -3894.061], 0.01);

    let episode = fixture().held_out_episode(1, 64).unwrap();
    assert_close(&sums(&episode.sample(2)), &[-28278.455, -159.708, -4683.854, -6034.045], 0.01);
    assert_eq!(episode.head_camera().unwrap().len(), 6);
}
