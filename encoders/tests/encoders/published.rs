//! The planner's default encoders, on their published weights. `tests/reference/encoders/published.py` wrote what
//! `transformers` gives.

use std::path::PathBuf;

use burn::tensor::Device;
use lockstep_encoders::{Dino, Resolution, TextEncoder};
use safetensors::SafeTensors;

use crate::support::fixture;

pub fn download(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("LOCKSTEP_MODELS").expect("LOCKSTEP_MODELS names a folder of models")).join(name)
}

fn assert_matches(name: &str, found: &[f32]) {
    let file = std::fs::read(fixture("expected/published.safetensors")).unwrap();
    let tensor = SafeTensors::deserialize(&file).unwrap().tensor(name).unwrap();
    let expected = Vec::from_iter(tensor.data().as_chunks().0.iter().copied().map(f32::from_le_bytes));
    assert_eq!(found.len(), expected.len());
    let squares = |values: &mut dyn Iterator<Item = f32>| values.map(|value| value * value).sum::<f32>();
    let error =
        (squares(&mut found.iter().zip(&expected).map(|(a, b)| a - b)) / squares(&mut expected.iter().copied())).sqrt();
    eprintln!("{name}: {error:e}");
    assert!(error < 1e-4, "{name} is off by {error}");
}

#[test]
#[ignore = "needs LOCKSTEP_MODELS"]
fn dinov2_small_matches_transformers() {
    let folder = download("facebook/dinov2-small");
    let level =
        |(colour, x, y): (usize, usize, usize)| (x * x / 97 + y * (colour + 2) + 90 * ((x / 40 + y / 30) % 2)) as u8;
    let image = Vec::from_iter((0..3 * 256 * 256).map(|at| level((at % 3, at / 3 % 256, at / 768))));
    let black = vec![0; image.len()];
    for resolution in [Resolution::Full, Resolution::Half] {
        let dino = Dino::load(&folder, resolution, &Device::flex()).unwrap();
        let slots = dino.encode(&[&image]);
        let among_others = dino.encode(&[&black, &image, &black, &image]);
        assert!(among_others.chunks(slots.len()).map(|own| own == slots).eq([false, true, false, true]));
        assert_matches(resolution.name(), &Vec::from_iter(slots.chunks(384).step_by(10)).concat());
    }
}

#[test]
#[ignore = "needs LOCKSTEP_MODELS"]
fn t5_small_matches_transformers() {
    let folder = download("google-t5/t5-small");
    let instruction = "watch the video carefully, then place the red cube on the second target".into();
    assert_matches("t5", &TextEncoder::open(&folder).unwrap().encode(&[instruction], 64, &Device::flex()).unwrap()[0]);
}

#[test]
fn another_network_is_not_taken_for_dinov2() {
    let error = Dino::load(&fixture("t5"), Resolution::Half, &Device::flex()).err().unwrap().to_string();
    assert!(
        error.contains("model.safetensors") && error.contains("give the folder of facebook/dinov2-small"),
        "{error}"
    );
}
