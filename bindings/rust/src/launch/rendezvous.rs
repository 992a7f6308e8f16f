//! How the processes of a job exchange a few values over TCP before NCCL connects them.
//!
//! Rank 0 listens on the first free port of a short range, and the others try each port of it. Rank 0 speaks first, with a line
//! that names its job, so a rank sends nothing to another job or to another program. The rank answers with its number and its
//! value, as a line of JSON. Once all have come, each gets a line with every value.

use crate::{Error, Result, abi};
use serde_json::{Value as Json, json};
use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

/// How long one port gets to accept a connection, and then to name its job.
const PORT_TIMEOUT: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_millis(5);
const LONGEST_RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// The most bytes of a greeting, or of one rank's line.
const LONGEST_LINE: usize = 4096;
const GREETING_START: &str = "rillet job ";

/// Where the ranks of one job meet.
#[derive(Clone, Debug, PartialEq)]
pub struct Rendezvous {
    /// Rank 0's host. With none, every rank is on this machine, and only loopback is used.
    pub host: Option<String>,
    pub ports: RangeInclusive<u16>,
    /// A name that the ranks of this job share, and those of other jobs do not.
    pub job: String,
    pub ranks: usize,
    pub timeout: Duration,
}

fn failure(message: impl ToString) -> Error {
    Error { code: abi::ERROR_RANKS, message: message.to_string() }
}

fn send(mut stream: &TcpStream, line: &str) -> io::Result<()> {
    stream.write_all(format!("{line}\n").as_bytes())
}

fn receive(stream: &TcpStream, longest: usize, timeout: Duration) -> io::Result<String> {
    let mut line = String::new();
    stream.set_read_timeout(Some(timeout))?;
    BufReader::new(stream.take(longest as u64)).read_line(&mut line)?;
    line.strip_suffix('\n').map(str::to_owned).ok_or(ErrorKind::UnexpectedEof.into())
}

/// Connects, and keeps the connection only if the listener's first line is `greeting`.
fn connect(address: SocketAddr, greeting: &str) -> io::Result<TcpStream> {
    let stream = TcpStream::connect_timeout(&address, PORT_TIMEOUT)?;
    match receive(&stream, LONGEST_LINE, PORT_TIMEOUT) {
        Ok(line) if line == greeting => Ok(stream),
        Ok(line) if line.starts_with(GREETING_START) => Err(io::Error::other("it is another job's")),
        _ => Err(io::Error::other("it is another program's")),
    }
}

/// A connection that rank 0 has greeted, and whose line has not all come.
struct Caller {
    stream: TcpStream,
    received: Vec<u8>,
}

impl Caller {
    fn greet(stream: TcpStream, greeting: &str) -> io::Result<Self> {
        send(&stream, greeting)?;
        stream.set_nonblocking(true).map(|()| Self { stream, received: Vec::new() })
    }

    /// The caller's rank and value, once they have come. An error means that the caller is no rank.
    fn poll(&mut self) -> io::Result<Option<(usize, Json)>> {
        match (&self.stream).take((LONGEST_LINE - self.received.len()) as u64).read_to_end(&mut self.received) {
            Err(error) if error.kind() == ErrorKind::WouldBlock && !self.received.ends_with(b"\n") => Ok(None),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(Some(serde_json::from_slice(&self.received)?)),
            _ => Err(ErrorKind::UnexpectedEof.into()),
        }
    }
}

impl Rendezvous {
    /// Gives every rank's value in order, once all have called this. `round` keeps one exchange of a job apart from the next.
    pub fn all_gather(&self, round: &str, rank: usize, value: Json) -> Result<Vec<Json>> {
        self.meet(round, rank, value).map(|(values, _)| values)
    }

    /// Gives rank 0 a lasting connection to each other rank, in their order, and each of those its own end.
    pub fn connect(&self, round: &str, rank: usize) -> Result<Vec<TcpStream>> {
        // Rank 0 writes no more until a rank has answered, since that rank's reader of lines would swallow it.
        let introduce = |mut stream: TcpStream| {
            let mut number = (rank as u64).to_le_bytes();
            stream.set_read_timeout(Some(self.timeout))?;
            if rank == 0 { stream.read_exact(&mut number) } else { stream.write_all(&number) }?;
            stream.set_read_timeout(None).and_then(|()| stream.set_nodelay(true))?;
            Ok((u64::from_le_bytes(number), stream))
        };
        let streams: io::Result<BTreeMap<_, _>> =
            self.meet(round, rank, Json::Null)?.1.into_iter().map(introduce).collect();
        Ok(streams.map_err(|error| failure(format!("the ranks cannot connect: {error}")))?.into_values().collect())
    }

    fn meet(&self, round: &str, rank: usize, value: Json) -> Result<(Vec<Json>, Vec<TcpStream>)> {
        let greeting = format!("{GREETING_START}{}", json!([self.job, self.ranks, round]));
        let (answer, streams) =
            if rank == 0 { self.serve(&greeting, value)? } else { self.join(&greeting, rank, value)? };
        match (answer["values"].as_array(), answer["error"].as_str()) {
            (Some(values), _) if values.len() == self.ranks => Ok((values.clone(), streams)),
            (_, error) => Err(failure(error.unwrap_or("rank 0's answer is damaged"))),
        }
    }

    fn addresses(&self) -> io::Result<Vec<IpAddr>> {
        match &self.host {
            Some(host) => Ok((host.as_str(), 0).to_socket_addrs()?.map(|address| address.ip()).collect()),
            None => Ok(vec![Ipv4Addr::LOCALHOST.into()]),
        }
    }

    fn host_name(&self) -> &str {
        self.host.as_deref().unwrap_or("127.0.0.1")
    }

    fn port_names(&self) -> String {
        let (first, last) = self.ports.clone().into_inner();
        if first == last { format!("port {first}") } else { format!("ports {first} to {last}") }
    }

    fn within_timeout(&self) -> String {
        format!("within {} s (`ranks_timeout`)", self.timeout.as_secs_f64())
    }

    fn twice(&self, rank: usize) -> String {
        format!(
            "two processes are rank {rank} of the job `{}`; if they are of two jobs, give each its own MASTER_PORT",
            self.job
        )
    }

    /// On its own machine a host's name may stand for 127.0.1.1, which no other machine reaches. So rank 0 listens on every
    /// interface, and not at the address of that name.
    fn listen(&self, greeting: &str) -> Result<TcpListener> {
        let is_ipv6 = self.addresses().is_ok_and(|all| all.iter().all(IpAddr::is_ipv6));
        let [interface, loopback]: [IpAddr; 2] = match self.host {
            None => [Ipv4Addr::LOCALHOST.into(); 2],
            Some(_) if is_ipv6 => [Ipv6Addr::UNSPECIFIED.into(), Ipv6Addr::LOCALHOST.into()],
            Some(_) => [Ipv4Addr::UNSPECIFIED.into(), Ipv4Addr::LOCALHOST.into()],
        };
        let mut cause = String::new();
        for port in self.ports.clone() {
            match TcpListener::bind((interface, port)) {
                Ok(listener) => return Ok(listener),
                Err(error) => cause = error.to_string(),
            }
            // A listener with this job's name may have taken ranks of ours, so it is told, and fails too.
            if let Ok(namesake) = connect((loopback, port).into(), greeting) {
                let _ =
                    send(&namesake, &json!([0, null]).to_string()).and_then(|()| receive(&namesake, 1, PORT_TIMEOUT));
                return Err(failure(self.twice(0)));
            }
        }
        Err(failure(format!("rank 0 cannot listen at {}: {cause}; choose others with MASTER_PORT", self.port_names())))
    }

    /// Rank 0's part. Gives the answer that it has sent to every rank that came, and their connections.
    fn serve(&self, greeting: &str, own: Json) -> Result<(Json, Vec<TcpStream>)> {
        let (listener, mut values, mut streams) = (self.listen(greeting)?, BTreeMap::from([(0, own)]), Vec::new());
        let answer = match self.collect(listener, greeting, &mut values, &mut streams) {
            Ok(()) => json!({"values": values.into_values().collect::<Json>()}),
            Err(error) => json!({"error": error.to_string()}),
        };
        let line = answer.to_string();
        for stream in &streams {
            // A rank that has gone meanwhile is missed by whatever the ranks do next.
            let _ = (stream.set_nonblocking(false))
                .and_then(|()| stream.set_write_timeout(Some(self.timeout)))
                .and_then(|()| send(stream, &line));
        }
        Ok((answer, streams))
    }

    /// Adds each rank's value and connection as it comes, until all have. No caller can hold up another.
    fn collect(
        &self,
        listener: TcpListener,
        greeting: &str,
        values: &mut BTreeMap<usize, Json>,
        streams: &mut Vec<TcpStream>,
    ) -> io::Result<()> {
        let (start, mut callers) = (Instant::now(), Vec::new());
        listener.set_nonblocking(true)?;
        while values.len() < self.ranks {
            if start.elapsed() > self.timeout {
                let missing = (0..self.ranks).filter(|rank| !values.contains_key(rank));
                return Err(io::Error::other(format!(
                    "these ranks did not reach rank 0 at {}, port {}, {}: {:?}",
                    self.host_name(),
                    listener.local_addr()?.port(),
                    self.within_timeout(),
                    missing.collect::<Vec<_>>()
                )));
            }
            match listener.accept() {
                Ok((stream, _)) => callers.extend(Caller::greet(stream, greeting)),
                Err(error) if [ErrorKind::WouldBlock, ErrorKind::ConnectionAborted].contains(&error.kind()) => {
                    std::thread::sleep(POLL_INTERVAL)
                }
                Err(error) => return Err(io::Error::other(format!("rank 0 cannot accept a connection: {error}"))),
            }
            for mut caller in std::mem::take(&mut callers) {
                match caller.poll() {
                    Ok(None) => callers.push(caller),
                    Ok(Some((rank, value))) if rank < self.ranks => {
                        streams.push(caller.stream);
                        if values.insert(rank, value).is_some() {
                            return Err(io::Error::other(self.twice(rank)));
                        }
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }

    /// Tries each port once. The error is that of the first, where rank 0 usually is.
    fn find_rank_zero(&self, greeting: &str, deadline: Instant) -> std::result::Result<TcpStream, String> {
        let (addresses, mut causes) = (self.addresses().map_err(|error| error.to_string())?, Vec::new());
        for address in self.ports.clone().flat_map(|port| addresses.iter().map(move |ip| SocketAddr::new(*ip, port))) {
            match connect(address, greeting) {
                Ok(stream) => return Ok(stream),
                Err(error) => causes.push(format!("{address}: {error}")),
            }
            if Instant::now() > deadline {
                break;
            }
        }
        causes.truncate(addresses.len());
        Err(causes.join("; "))
    }

    /// Any other rank's part. Gives rank 0's answer, and the connection.
    fn join(&self, greeting: &str, rank: usize, value: Json) -> Result<(Json, Vec<TcpStream>)> {
        let (deadline, mut pause) = (Instant::now() + self.timeout, POLL_INTERVAL);
        let stream = loop {
            match self.find_rank_zero(greeting, deadline) {
                Ok(stream) => break stream,
                Err(cause) if Instant::now() > deadline => {
                    return Err(failure(format!(
                        "rank {rank} did not find rank 0 of the job `{}` at {}, {}, {}. {cause}",
                        self.job,
                        self.host_name(),
                        self.port_names(),
                        self.within_timeout()
                    )));
                }
                Err(_) => std::thread::sleep(pause),
            }
            pause = LONGEST_RETRY_INTERVAL.min(2 * pause);
        };
        // Rank 0 began to wait before now, so its own timeout comes first, and names the ranks that are missing.
        let answer = send(&stream, &json!([rank, value]).to_string())
            .and_then(|()| receive(&stream, LONGEST_LINE * self.ranks, self.timeout + PORT_TIMEOUT))
            .and_then(|line| Ok(serde_json::from_str(&line)?));
        answer.map(|answer| (answer, vec![stream])).map_err(|error| match error.kind() {
            ErrorKind::WouldBlock => failure(format!("rank 0 did not answer {}", self.within_timeout())),
            _ => failure(format!("rank 0 ended before every rank had come: {error}")),
        })
    }
}
