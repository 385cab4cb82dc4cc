//! The frozen encoders that the user names: on a GPU if this build sees one, else on the CPUs.

use std::path::Path;

use lockstep_dataset::{Instructions, Latents};
use lockstep_serving::{open_frame_encoder, open_text_encoder};

use crate::{Error, Hardware, Result};

/// From the value of `--encoder`.
pub fn frame_encoder(choice: &str) -> Result<Latents> {
    match choice.split_once(':').map_or((choice, None), |(kind, rest)| (kind, Some(rest))) {
        ("pixels", None) => Ok(Latents::Pixels),
        ("precomputed", name) => Ok(Latents::Precomputed(name.map(String::from))),
        ("wan2.2", Some(path)) if !path.is_empty() => {
            Ok(Latents::Encoded(open_frame_encoder(&expand_home(path), Hardware::first_gpu()?)?))
        }
        _ => Err(Error::BadInput(format!("--encoder {choice} is not known; use pixels, wan2.2:PATH or precomputed"))),
    }
}

/// From the value of `--text-encoder`.
pub fn text_encoder(choice: &str) -> Result<Instructions> {
    match (choice, choice.split_once(':')) {
        ("none", _) => Ok(Instructions::None),
        ("precomputed", _) => Ok(Instructions::Precomputed),
        (_, Some(("umt5" | "t5", path))) if !path.is_empty() => {
            Ok(Instructions::Encoded(open_text_encoder(&expand_home(path), Hardware::first_gpu()?)?))
        }
        _ => Err(Error::BadInput(format!("--text-encoder {choice} is not known; use umt5:PATH, precomputed or none"))),
    }
}

/// A shell leaves `~` alone after a colon.
fn expand_home(path: &str) -> std::path::PathBuf {
    path.strip_prefix("~/").zip(std::env::home_dir()).map_or(Path::new(path).into(), |(rest, home)| home.join(rest))
}
