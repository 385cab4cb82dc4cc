//! Collectives for data-parallel training, whose results do not depend on the number of ranks: reduce-scatter and
//! all-gather, which together are an all-reduce.
//!
//! Gradients are summed in place along one fixed binary tree over the index of the terms, whichever rank holds them. A
//! [`plan`] says what each rank sends, receives and adds, so that NCCL, MPI and TCP run the same algorithm. On CPUs a
//! [`Communicator`] carries it out.
//!
//! ```
//! use lockstep_collective::share;
//!
//! // Three ranks divide 32 micro-batches.
//! assert_eq!([0, 1, 2].map(|rank| share(32, 3, rank)), [0..10, 10..21, 21..32]);
//! ```

mod communicator;
mod error;
mod handshake;
mod host;
#[cfg(feature = "mpi")]
pub mod mpi;
#[cfg(feature = "cuda")]
pub mod nccl;
pub mod plan;
mod port;
pub mod rendezvous;
mod tcp;
mod topology;
mod tree;

pub use communicator::{Communicator, Transport};
pub use error::{Error, Result};
pub use handshake::Secret;
pub use tcp::{TcpListener, TcpMesh};
pub use topology::{Topology, share};
