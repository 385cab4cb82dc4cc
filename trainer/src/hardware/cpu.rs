//! Tensors on CPUs, over the built-in TCP collective or MPI.

use std::time::Duration;

use burn::backend::Flex;
use burn::tensor::Device;
use lockstep_collective::{Result, Secret, TcpListener, TcpMesh, Transport};
use lockstep_models::tensor;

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
    Ok(over_mesh(listener.connect(seat.rank, &addresses, &Secret::new(secret), timeout)?))
}

pub fn over_mesh(mut mesh: TcpMesh) -> Box<dyn Transport<Flat>> {
    transport(move |sends, due| mesh.exchange(sends, due))
}

impl<F> Transport<Flat> for InHostMemory<F>
where
    F: FnMut(&[(usize, &[f32])], &[(usize, usize)]) -> Result<Vec<Vec<f32>>> + Send,
{
    fn exchange(&mut self, sends: Vec<(usize, Flat)>, due: &[(usize, usize)]) -> Result<Vec<Flat>> {
        let in_place = |flat: Flat| flat.0.try_into_primitive::<Flex>().expect("a constant on the CPU");
        let sends: Vec<_> = sends.into_iter().map(|(rank, flat)| (rank, in_place(flat))).collect();
        let sends: Vec<_> = sends.iter().map(|(rank, part)| (*rank, part.as_slice().expect("flat f32"))).collect();
        let received = (self.0)(&sends, due)?.into_iter().zip(due);
        Ok(received.map(|(values, &(_, length))| Flat(tensor(values, [length], &Device::flex()))).collect())
    }
}
