//! Tensors on CPUs over the built-in TCP collective.

use std::net::Ipv4Addr;
use std::time::Duration;

use burn::tensor::Device;
use lockstep_collective::{Secret, TcpListener, TcpMesh, Transport};
use lockstep_models::{tensor, values};

use crate::replica::Flat;
use crate::{Result, Supervisor};

struct Tcp(TcpMesh);

pub fn connect(
    rank: usize,
    secret: &str,
    timeout: Duration,
    supervisor: &dyn Supervisor,
) -> Result<Box<dyn Transport<Flat>>> {
    let listener = TcpListener::bind(Ipv4Addr::LOCALHOST.into())?;
    let addresses = supervisor.meet(listener.address()?.to_string())?;
    let addresses: Vec<_> = addresses.iter().map(|text| text.parse().expect("every rank gave an address")).collect();
    Ok(Box::new(Tcp(listener.connect(rank, &addresses, &Secret::new(secret), timeout)?)))
}

impl Transport<Flat> for Tcp {
    fn exchange(
        &mut self,
        sends: Vec<(usize, Flat)>,
        due: &[(usize, usize)],
    ) -> lockstep_collective::Result<Vec<Flat>> {
        let sends: Vec<_> = sends.into_iter().map(|(rank, flat)| (rank, values(flat.0))).collect();
        let sends: Vec<_> = sends.iter().map(|(rank, values)| (*rank, values.as_slice())).collect();
        let received = self.0.exchange(&sends, due)?.into_iter().zip(due);
        Ok(received.map(|(values, &(_, length))| Flat(tensor(values, [length], &Device::flex()))).collect())
    }
}
