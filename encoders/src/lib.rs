//! The pretrained networks that turn camera images and instructions into what a policy reads.
//!
//! All load published checkpoints by their own tensor names, and compute in f32 with the matmul of `lockstep-nn`,
//! whose results on a CPU do not depend on the number of threads. All are frozen but [`resnet`], which trains with its
//! policy, in that policy's precision.
//!
//! ```no_run
//! use std::path::Path;
//!
//! use burn::tensor::Device;
//! use lockstep_encoders::{TextEncoder, WanVae};
//!
//! let folder = Path::new("Wan2.2-TI2V-5B");
//! let device = Device::flex();
//! let latent = WanVae::load(folder, &device)?.encode(&vec![0; 160 * 320 * 3]);
//! assert_eq!(latent.len(), 48 * 10 * 20);
//! let features = TextEncoder::open(folder)?.encode(&["Pick up the bottle.".into()], 64, &device)?;
//! assert_eq!(features[0].len() % 4096, 0);
//! # Ok::<(), lockstep_encoders::Error>(())
//! ```

mod adapters;
mod checkpoint;
mod dino;
mod error;
mod files;
mod identity;
pub mod resnet;
mod stored;
mod text;
mod vae;

pub use adapters::{open_frame_encoder, open_text_encoder};
pub use dino::{Dino, Resolution};
pub use error::{Error, Result};
pub use text::TextEncoder;
pub use vae::WanVae;
