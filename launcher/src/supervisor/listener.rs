//! A supervisor's ports, and how a follower connects to its leader.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use lockstep_collective::rendezvous::Identity;
use lockstep_run::rendezvous::{Rendezvous, RendezvousStore};

use super::NodeInfo;
use super::nodes::{Arrival, Connection, Notice};
use crate::exit::bad_input;
use crate::placement::Placement;
use crate::protocol::Inbox;

/// The port at which followers join. It is opened when this supervisor first leads, and stays open.
pub struct Listener {
    pub rendezvous: Rendezvous,
    /// Once that leader has gone, callers are hung up on.
    leader: Arc<Mutex<Sender<Notice>>>,
}

fn identity() -> Identity {
    Identity::new(std::env::var("LOCKSTEP_SECRET").unwrap_or_default())
}

/// The addresses to try in turn. The first also takes IPv4, but fails on a machine without IPv6.
pub fn every_interface(port: u16) -> [SocketAddr; 2] {
    [(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()]
}

/// Listens only on loopback if the job is on one machine. Also returns the addresses at which others may call.
pub fn bind(placement: &Placement, port: u16) -> io::Result<(TcpListener, Vec<String>)> {
    let interfaces = if placement.on_one_machine { Vec::new() } else { if_addrs::get_if_addrs()? };
    let outward = interfaces.iter().filter(|interface| !interface.is_loopback());
    let hosts: Vec<String> = outward.map(|interface| interface.ip().to_string()).collect();
    if hosts.is_empty() {
        return Ok((TcpListener::bind((Ipv4Addr::LOCALHOST, port))?, vec![Ipv4Addr::LOCALHOST.to_string()]));
    }
    Ok((TcpListener::bind(&every_interface(port)[..])?, hosts))
}

impl Listener {
    pub fn open(info: &NodeInfo, rendezvous_store: RendezvousStore, notify: Sender<Notice>) -> Result<Listener> {
        let placement = &info.placement;
        // Another supervisor may share its machine with number 0, unless it has a pod.
        let port = if placement.index == 0 || placement.is_replaced() { placement.port } else { 0 };
        let busy = |error| bad_input!("cannot listen at port {port}: {error}; choose another MASTER_PORT, or unset it");
        let (listener, hosts) = bind(placement, port).map_err(busy)?;
        let identity = identity();
        let rendezvous = Rendezvous {
            job: placement.job.clone(),
            hosts,
            port: listener.local_addr()?.port(),
            public_key: identity.public_key(),
            index: placement.index,
            yields: false,
            data_versions: Vec::new(),
        };
        let leader = Arc::new(Mutex::new(notify));
        let (current, silence) = (leader.clone(), info.silence());
        let welcome = move |stream: TcpStream| {
            let arrive = || {
                stream.set_read_timeout(Some(silence)).ok()?;
                let mut inbox = Inbox::new(stream.try_clone().ok()?);
                let arrival = Arrival { hello: inbox.next().ok()?, inbox, connection: Connection::new(stream).ok()? };
                current.lock().ok()?.send(Notice::Arrived(Box::new(arrival))).ok()
            };
            arrive();
        };
        identity.accept(listener, move |key| rendezvous_store.is_vouched_for(key), welcome)?;
        Ok(Listener { rendezvous, leader })
    }

    /// For a supervisor that leads again.
    pub fn forward_to(&self, notify: Sender<Notice>) {
        *self.leader.lock().expect("nothing panics while it holds the lock") = notify;
    }
}

/// The inner error says why the leader could not be joined this time.
pub fn connect(
    info: &NodeInfo,
    rendezvous_store: &RendezvousStore,
    leader: &Rendezvous,
) -> Result<Result<TcpStream, String>> {
    let identity = identity();
    let mut refusals = Vec::new();
    let named = info.placement.leader_host.iter().filter(|_| leader.index == 0);
    let others = leader.hosts.iter().filter(|host| named.clone().all(|named| named != *host));
    let stream = rendezvous_store.vouching_for(&identity.public_key(), || {
        named.clone().chain(others).find_map(|host| {
            let stream = identity.connect(host, leader.port, &leader.public_key);
            stream.inspect_err(|error| refusals.push(format!("{host} port {}: {error}", leader.port))).ok()
        })
    })?;
    let cure = "check the network between the nodes, and that LOCKSTEP_SECRET is the same on all";
    Ok(stream.ok_or_else(|| format!("{}; {cure}", refusals.join(", "))))
}
