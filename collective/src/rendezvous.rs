//! How the supervisors of a job find one another, without a secret that the user must hand out.
//!
//! Each makes a key pair, and shows its public key in a place that only the job can write. Two of them then derive a
//! secret that is stored nowhere, and prove it to each other.

use std::io::{self, ErrorKind};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use aws_lc_rs::agreement::{self, PrivateKey, UnparsedPublicKey, X25519};
use tokio::io::AsyncReadExt;
use tokio::task::spawn_blocking;

use crate::handshake::{Secret, handshake};
use crate::port::{self, LISTENER};

const GREETING: &[u8; 16] = b"lockstep-join-1\n";

/// One supervisor's key pair.
pub struct Identity {
    private: PrivateKey,
    public: Vec<u8>,
    passphrase: String,
}

impl Identity {
    /// Makes a key pair. Only those with the same `passphrase`, which may be empty, can connect.
    pub fn new(passphrase: String) -> Identity {
        let private = PrivateKey::generate(&X25519).expect("the system has a source of randomness");
        let public = private.compute_public_key().expect("a new key is valid").as_ref().to_vec();
        Identity { private, public, passphrase }
    }

    /// The public key, in hex.
    pub fn public_key(&self) -> String {
        hex::encode(&self.public)
    }

    fn secret_with(&self, public: &[u8]) -> io::Result<Secret> {
        let derive = |shared: &[u8]| Ok(Secret::new(hex::encode(shared) + &self.passphrase));
        agreement::agree(&self.private, UnparsedPublicKey::new(&X25519, public), ErrorKind::InvalidData.into(), derive)
    }

    /// Calls the holder of `their_key` at `host`.
    pub fn connect(&self, host: &str, port: u16, their_key: &str) -> io::Result<TcpStream> {
        let secret = self.secret_with(&hex::decode(their_key).map_err(io::Error::other)?)?;
        port::call((host, port), &[GREETING, &self.public[..]].concat(), &secret)
    }

    /// Accepts callers in the background, for as long as the process lives. `welcome` gets the stream of each whose
    /// public key `is_vouched_for`. Both may block.
    pub fn accept(
        self,
        listener: TcpListener,
        is_vouched_for: impl Fn(&str) -> bool + Clone + Send + 'static,
        welcome: impl Fn(TcpStream) + Clone + Send + 'static,
    ) -> io::Result<()> {
        let identity = Arc::new(self);
        let admit = move |mut stream: tokio::net::TcpStream| {
            let (identity, is_vouched_for) = (identity.clone(), is_vouched_for.clone());
            async move {
                let (mut greeting, mut key) = ([0; GREETING.len()], [0; 32]);
                stream.read_exact(&mut greeting).await?;
                if greeting != *GREETING {
                    return Err(ErrorKind::InvalidData.into());
                }
                stream.read_exact(&mut key).await?;
                if !spawn_blocking(move || is_vouched_for(&hex::encode(key))).await? {
                    return Err(ErrorKind::PermissionDenied.into());
                }
                handshake(&mut stream, &identity.secret_with(&key)?, LISTENER).await.map(|_| stream)
            }
        };
        port::accept(listener, admit, welcome)
    }
}
