//! Accepts connections, bounds what a slow client can hold, and winds them down.

use std::io::{self, ErrorKind};
use std::pin::pin;
use std::time::{Duration, Instant};

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use socket2::SockRef;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};
use tokio_io_timeout::TimeoutWriter;

use super::listener::BACKLOG;

/// The most that a connection buffers in each direction, and so the limit on a request's headers.
const BUFFER_BYTES: usize = 64 << 10;
/// The most that the kernel queues beyond what the client has room for. Left alone it queues megabytes,
/// and takes no more until a third have gone, so a client that reads slowly seems to read nothing.
const UNSENT_BYTES: u32 = 16 << 10;
/// How long a client gets to begin its first request once the server is stopping, and to finish
/// sending one that has been refused.
const GRACE: Duration = Duration::from_secs(2);
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

pub(super) struct Connections {
    router: Router,
    /// How long a client may take over its headers, stay idle, or leave its reply unread.
    patience: Duration,
    /// Each send asks the open connections to close after their current request. True means that
    /// the server is stopping. Every connection holds a receiver.
    close: watch::Sender<bool>,
}

impl Connections {
    pub(super) fn new(router: Router, patience: Duration) -> Self {
        Self { router, patience, close: watch::Sender::new(false) }
    }

    /// Serves until `stop`, then closes the port and waits for the open requests.
    pub(super) async fn serve(self, listener: TcpListener, stop: impl Future) {
        tokio::select! {
            biased;
            _ = stop => {}
            () = self.accept(&listener) => {}
        }
        // Closing would reset the clients in the backlog, which cannot tell that nothing was done for them.
        if let Ok(listener) = listener.into_std() {
            for stream in listener.incoming().take(BACKLOG as usize).map_while(Result::ok) {
                let _ =
                    stream.set_nonblocking(true).and_then(|()| TcpStream::from_std(stream)).map(|stream| {
                        self.open(stream);
                    });
            }
        }
        self.close.send_replace(true);
        self.close.closed().await;
    }

    async fn accept(&self, listener: &TcpListener) {
        let mut warned: Option<Instant> = None;
        loop {
            let error = match listener.accept().await {
                Ok((stream, _)) => {
                    self.open(stream);
                    continue;
                }
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => continue,
                Err(error) => error,
            };
            if warned.is_none_or(|warned| warned.elapsed() > WARNING_INTERVAL) {
                warned = Some(Instant::now());
                tracing::warn!(
                    "cannot accept a connection: {error}; new clients wait for others to finish\n  \
                     help: each client takes an open file, so raise the hard limit (ulimit -Hn)"
                );
            }
            // Otherwise clients that are done would keep the files that the waiting ones need.
            self.close.send_replace(false);
            sleep(ACCEPT_PAUSE).await;
        }
    }

    fn open(&self, mut stream: TcpStream) {
        let (router, patience, mut close) = (self.router.clone(), self.patience, self.close.subscribe());
        tokio::spawn(async move {
            // A token is a small write, which Nagle's algorithm would hold until the last was acknowledged.
            let _ = stream.set_nodelay(true);
            let _ = SockRef::from(&stream).set_tcp_notsent_lowat(UNSENT_BYTES);
            let outcome = converse(&mut stream, router, patience, &mut close).await;
            drop(close);
            match outcome {
                // Closing with input unread resets the connection, and the client may lose the refusal.
                Ok(()) => _ = timeout(GRACE, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await,
                Err(error) if is_stalled_write(&error) => {
                    tracing::warn!("dropped a client that read nothing for {patience:?} (--client-timeout)");
                    // Frees what the kernel still holds for it.
                    let _ = stream.set_zero_linger();
                }
                Err(error) => tracing::debug!("a connection ended: {error}"),
            }
        });
    }
}

async fn converse(
    stream: &mut TcpStream,
    router: Router,
    patience: Duration,
    close: &mut watch::Receiver<bool>,
) -> hyper::Result<()> {
    let (router, used) = (TowerToHyperService::new(router), Notify::new());
    let service = service_fn(|request| {
        used.notify_one();
        router.call(request)
    });
    let mut stream = TimeoutWriter::new(stream);
    stream.set_timeout(Some(patience));
    let mut connection = pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(patience)
            .max_buf_size(BUFFER_BYTES)
            .serve_connection(TokioIo::new(Box::pin(stream)), service)
    );
    // Clients send again when a connection that they reuse has closed, but not when a new one has.
    let may_close = async {
        let _ = close.changed().await;
        let overdue = async {
            let _ = close.wait_for(|&stopping| stopping).await;
            sleep(GRACE).await;
        };
        tokio::select! {
            () = used.notified() => {}
            () = overdue => {}
        }
    };
    tokio::select! {
        biased;
        outcome = &mut connection => return outcome,
        () = may_close => connection.as_mut().graceful_shutdown(),
    }
    connection.await
}

fn is_stalled_write(error: &hyper::Error) -> bool {
    let cause = std::error::Error::source(error).and_then(|cause| cause.downcast_ref::<io::Error>());
    cause.is_some_and(|cause| cause.kind() == ErrorKind::TimedOut)
}
