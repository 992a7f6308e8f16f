//! Accepting connections, dropping those that stall, and draining them at the end.

use super::{Server, routes, shutdown};
use crate::console::CONSOLE;
use anyhow::Result;
use axum::Router;
use futures_util::future::select;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::{Sleep, sleep, timeout};

/// Further ones wait in the system's backlog. It is half of the usual limit on open files.
const MOST_CONNECTIONS: u32 = 512;
const MOST_HEADER_BYTES: usize = 64 << 10;
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Serves until a stop is requested and the accepted requests have ended. Any that outlast the drain are cancelled.
pub fn serve(listener: std::net::TcpListener, server: Arc<Server>) -> Result<()> {
    listener.set_nonblocking(true)?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let (slots, (close, closing)) = (Arc::new(Semaphore::new(MOST_CONNECTIONS as usize)), watch::channel(false));
        let accepting = tokio::spawn(accept(TcpListener::from_std(listener)?, server.clone(), slots.clone(), closing));
        while !shutdown::is_requested() {
            server.jobs.expire();
            sleep(POLL_INTERVAL).await;
        }
        server.queue.close();
        CONSOLE.say("finishing the accepted requests; a second Ctrl-C stops at once");
        // New connections are still served, so that a probe learns of the drain and a client can fetch its video.
        let drain = async {
            while server.queue.accepted() != [0, 0] || server.jobs.are_awaited() {
                sleep(POLL_INTERVAL).await;
            }
            accepting.abort();
            close.send_replace(true);
            slots.acquire_many(MOST_CONNECTIONS).await
        };
        if timeout(Duration::from_secs(server.limits.drain_seconds.into()), drain).await.is_err() {
            CONSOLE.say("warning: some requests outlasted --drain-seconds, and were cancelled");
        }
        Ok(())
    })
}

async fn accept(listener: TcpListener, server: Arc<Server>, slots: Arc<Semaphore>, closing: watch::Receiver<bool>) {
    let (idle, routes) = (server.limits.idle(), routes::router(server));
    while let Ok(slot) = slots.clone().acquire_owned().await {
        match listener.accept().await {
            Ok((socket, _)) => {
                let connection = converse(socket, routes.clone(), idle, closing.clone());
                tokio::spawn(async move { (connection.await, drop(slot)) });
            }
            // Such as too many open files, which passes as connections end.
            Err(_) => sleep(POLL_INTERVAL).await,
        }
    }
}

/// When the client hangs up, hyper drops the handler, and with it the request's events.
async fn converse(socket: TcpStream, routes: Router, idle: Duration, mut closing: watch::Receiver<bool>) {
    // A token must not wait to be joined with the next.
    _ = socket.set_nodelay(true);
    let socket = TokioIo::new(WriteTimeout { socket, limit: idle, deadline: None });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(idle).max_buf_size(MOST_HEADER_BYTES);
    let mut connection = pin!(builder.serve_connection(socket, TowerToHyperService::new(routes)));
    let closed = pin!(async { _ = closing.wait_for(|is_closing| *is_closing).await });
    if let futures_util::future::Either::Right(_) = select(connection.as_mut(), closed).await {
        connection.as_mut().graceful_shutdown();
        _ = connection.await;
    }
}

/// A socket whose writes fail once the client has read nothing for `limit`.
struct WriteTimeout {
    socket: TcpStream,
    limit: Duration,
    deadline: Option<Pin<Box<Sleep>>>,
}

impl AsyncRead for WriteTimeout {
    fn poll_read(mut self: Pin<&mut Self>, task: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(task, buffer)
    }
}

impl AsyncWrite for WriteTimeout {
    fn poll_write(mut self: Pin<&mut Self>, task: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let Self { socket, limit, deadline } = &mut *self;
        if let written @ Poll::Ready(_) = Pin::new(socket).poll_write(task, bytes) {
            *deadline = None;
            return written;
        }
        ready!(deadline.get_or_insert_with(|| Box::pin(sleep(*limit))).as_mut().poll(task));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, task: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(task)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, task: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(task)
    }
}
