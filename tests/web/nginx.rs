//! A real nginx with TLS, which serves a dashboard under `/jobs/` as the manual says.

use std::net::{SocketAddr, TcpStream};
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use crate::support::eventually;
use crate::support::server::free_port;

pub struct Nginx {
    pub url: String,
    child: Child,
    _directory: TempDir,
}

impl Nginx {
    pub fn start(target: SocketAddr) -> Self {
        let (directory, port) = (TempDir::new().unwrap(), free_port());
        let certify = "req -x509 -newkey rsa:2048 -nodes -subj /CN=127.0.0.1 -keyout key.pem -out cert.pem";
        assert!(
            Command::new("openssl").args(certify.split(' ')).current_dir(&directory).output().unwrap().status.success()
        );
        let manual = include_str!("../../docs/monitoring.md").split_once("```nginx\n").unwrap().1;
        let location = manual.split_once("```").unwrap().0.replace("127.0.0.1:7878", &target.to_string());
        let paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path {kind};"))
            .concat();
        let settings = format!(
            "daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
             http {{ access_log off; {paths}
                 server {{ listen 127.0.0.1:{port} ssl; ssl_certificate cert.pem; ssl_certificate_key key.pem; {location} }} }}"
        );
        std::fs::write(directory.path().join("nginx.conf"), settings).unwrap();
        let mut command = Command::new("nginx");
        command.arg("-p").arg(directory.path()).args(["-c", "nginx.conf", "-e", "stderr"]).stdin(Stdio::null());
        let child = command.spawn().expect("nginx is missing; ./dev browsers installs it");
        let nginx = Self { url: format!("https://127.0.0.1:{port}/jobs/"), child, _directory: directory };
        eventually("nginx listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        nginx
    }
}

impl Drop for Nginx {
    fn drop(&mut self) {
        drop((self.child.kill(), self.child.wait()));
    }
}
