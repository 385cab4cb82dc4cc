//! Tensors on CPUs, over the built-in TCP collective or MPI.

use std::time::Duration;

use burn::tensor::Device;
use lockstep_collective::{Result, Secret, TcpListener, Transport};
use lockstep_models::{tensor, values};

use crate::replica::Flat;
use crate::{Seat, Supervisor};

/// A function that does [`Transport::exchange`] for values in host memory.
struct InHostMemory<F>(F);

pub fn transport(
    exchange: impl FnMut(&[(usize, &[f32])], &[(usize, usize)]) -> Result<Vec<Vec<f32>>> + Send + 'static,
) -> Box<dyn Transport<Flat>> {
    Box::new(InHostMemory(exchange))
}

pub fn over_tcp(
    seat: &Seat,
    secret: &str,
    timeout: Duration,
    supervisor: &dyn Supervisor,
) -> crate::Result<Box<dyn Transport<Flat>>> {
    let listener = TcpListener::bind(seat.address)?;
    let addresses = supervisor.meet(listener.address()?.to_string())?;
    let addresses: Vec<_> = addresses.iter().map(|text| text.parse().expect("every rank gave an address")).collect();
    let mut mesh = listener.connect(seat.rank, &addresses, &Secret::new(secret), timeout)?;
    Ok(transport(move |sends, due| mesh.exchange(sends, due)))
}

impl<F> Transport<Flat> for InHostMemory<F>
where
    F: FnMut(&[(usize, &[f32])], &[(usize, usize)]) -> Result<Vec<Vec<f32>>> + Send,
{
    fn exchange(&mut self, sends: Vec<(usize, Flat)>, due: &[(usize, usize)]) -> Result<Vec<Flat>> {
        let sends: Vec<_> = sends.into_iter().map(|(rank, flat)| (rank, values(flat.0))).collect();
        let sends: Vec<_> = sends.iter().map(|(rank, values)| (*rank, values.as_slice())).collect();
        let received = (self.0)(&sends, due)?.into_iter().zip(due);
        Ok(received.map(|(values, &(_, length))| Flat(tensor(values, [length], &Device::flex()))).collect())
    }
}
