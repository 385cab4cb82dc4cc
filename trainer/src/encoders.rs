//! The frozen encoders as import uses them: on a GPU if this build sees one, else on the CPUs.

use std::path::Path;
use std::sync::Arc;

use burn::tensor::Device;
use lockstep_dataset::{Encoder, FrameEncoder, Instructions, Latents, MAX_TOKENS, TextEncoder, TextEncoding};
use lockstep_models::encoders::{self, WanVae};

use crate::{Error, Hardware, Result};

struct Frames(WanVae);

struct Text(encoders::TextEncoder, Device);

/// From the value of `--encoder`.
pub fn frame_encoder(choice: &str) -> Result<Latents> {
    match choice.split_once(':').map_or((choice, None), |(kind, rest)| (kind, Some(rest))) {
        ("pixels", None) => Ok(Latents::Pixels),
        ("precomputed", name) => Ok(Latents::Precomputed(name.map(String::from))),
        ("wan2.2", Some(path)) if !path.is_empty() => {
            let network = WanVae::load(&expand_home(path), &device()?).map_err(bad_input)?;
            Ok(Latents::Encoded(Arc::new(Frames(network))))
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
            let network = encoders::TextEncoder::open(&expand_home(path)).map_err(bad_input)?;
            Ok(Instructions::Encoded(Arc::new(Text(network, device()?))))
        }
        _ => Err(Error::BadInput(format!("--text-encoder {choice} is not known; use umt5:PATH, precomputed or none"))),
    }
}

/// A shell leaves `~` alone after a colon.
fn expand_home(path: &str) -> std::path::PathBuf {
    path.strip_prefix("~/").zip(std::env::home_dir()).map_or(Path::new(path).into(), |(rest, home)| home.join(rest))
}

fn device() -> Result<Device> {
    let hardware = Hardware::best();
    hardware.check_libraries(1).map(|()| hardware.device(0))
}

fn bad_input(error: encoders::Error) -> Error {
    Error::BadInput(error.to_string())
}

impl FrameEncoder for Frames {
    fn describe(&self) -> Encoder {
        Encoder { name: "wan2.2".into(), identity: self.0.identity().into(), latent: self.0.latent() }
    }

    fn encode(&self, tiles: &[u8]) -> Vec<f32> {
        self.0.encode(tiles)
    }
}

impl TextEncoder for Text {
    fn encoding(&self) -> TextEncoding {
        TextEncoding { identity: self.0.identity().into(), width: self.0.width() }
    }

    fn encode(&self, tasks: &[String]) -> lockstep_dataset::Result<Vec<Vec<f32>>> {
        self.0.encode(tasks, MAX_TOKENS, &self.1).map_err(|error| lockstep_dataset::Error::Invalid(error.to_string()))
    }
}
