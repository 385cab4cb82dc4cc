//! Ports at which only a job's own processes get in.

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use tokio::net::ToSocketAddrs;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::handshake::{Secret, handshake};

const CONNECTING: Duration = Duration::from_secs(2);
const HANDSHAKE: Duration = Duration::from_secs(10);
/// Callers beyond this many wait their turn, so that strangers cannot use up the process's file descriptors.
const MAX_CALLERS: usize = 128;
/// The numbers of the two ends in a handshake.
pub(crate) const LISTENER: usize = 0;
pub(crate) const CALLER: usize = 1;

impl Secret {
    /// Calls a port that is [guarded](Secret::guard) by this secret.
    pub fn connect(&self, address: SocketAddr) -> io::Result<TcpStream> {
        call(address, &[], self)
    }

    /// Accepts callers in the background, for as long as the process lives. `welcome`, which may block, gets the stream
    /// of each that proves this secret.
    pub fn guard(self, listener: TcpListener, welcome: impl Fn(TcpStream) + Clone + Send + 'static) -> io::Result<()> {
        let admit = move |mut stream| {
            let secret = self.clone();
            async move { handshake(&mut stream, &secret, LISTENER).await.map(|_| stream) }
        };
        accept(listener, admit, welcome)
    }
}

pub(crate) fn call(address: impl ToSocketAddrs, greeting: &[u8], secret: &Secret) -> io::Result<TcpStream> {
    runtime()?.block_on(async {
        let mut stream = timeout(CONNECTING, tokio::net::TcpStream::connect(address)).await??;
        stream.set_nodelay(true)?;
        tokio::io::AsyncWriteExt::write_all(&mut stream, greeting).await?;
        timeout(HANDSHAKE, handshake(&mut stream, secret, CALLER)).await??;
        blocking(stream)
    })
}

/// `admit` returns a caller's stream once that has proved who it is.
pub(crate) fn accept<F: Future<Output = io::Result<tokio::net::TcpStream>> + Send + 'static>(
    listener: TcpListener,
    admit: impl Fn(tokio::net::TcpStream) -> F + Send + 'static,
    welcome: impl Fn(TcpStream) + Clone + Send + 'static,
) -> io::Result<()> {
    let runtime = runtime()?;
    listener.set_nonblocking(true)?;
    let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
    let accept = async move {
        let turns = Arc::new(Semaphore::new(MAX_CALLERS));
        while let Ok(turn) = turns.clone().acquire_owned().await {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            stream.set_nodelay(true).ok();
            let (admitted, welcome) = (timeout(HANDSHAKE, admit(stream)), welcome.clone());
            tokio::spawn(async move {
                if let Ok(Ok(stream)) = admitted.await {
                    spawn_blocking(move || blocking(stream).map(welcome));
                }
                drop(turn);
            });
        }
    };
    std::thread::spawn(move || runtime.block_on(accept));
    Ok(())
}

fn runtime() -> io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

fn blocking(stream: tokio::net::TcpStream) -> io::Result<TcpStream> {
    let stream = stream.into_std()?;
    stream.set_nonblocking(false)?;
    Ok(stream)
}
