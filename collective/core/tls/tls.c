/* Does what cipher.h asks with OpenSSL, as TLS 1.3 with an external pre-shared key. */
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "cipher.h"

#if OPENSSL_VERSION_NUMBER < 0x10101000L
#error "TLS 1.3 takes OpenSSL 1.1.1 or later"
#endif

#define UNUSED __attribute__((unused))
#define SUITE "TLS_AES_128_GCM_SHA256"
static const unsigned char SUITE_CODE[] = {0x13, 0x01};
/* A key's identity travels in the clear, so every job has the same one. */
static const unsigned char IDENTITY[] = "collective";
#define IDENTITY_BYTES (sizeof IDENTITY - 1)

struct Session {
    SSL *ssl;
    Spool *in, *out;
    Keying keying;
    /* These say how much the sending key has been used, and since when. */
    uint64_t records;
    double renewed;
};

static SSL_CTX *context;
static BIO_METHOD *spools;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static int spool_read(BIO *bio, char *data, int room) {
    Spool *in = ((Session *)BIO_get_data(bio))->in;
    size_t held = in->end - in->start, bytes = held < (size_t)room ? held : (size_t)room;
    BIO_clear_retry_flags(bio);
    if (!held) return BIO_set_retry_read(bio), -1;
    memcpy(data, in->data + in->start, bytes);
    in->start += bytes;
    return bytes;
}

static int spool_write(BIO *bio, const char *data, int bytes) {
    Spool *out = ((Session *)BIO_get_data(bio))->out;
    BIO_clear_retry_flags(bio);
    if ((size_t)bytes > out->size - out->end) return -1;
    memcpy(out->data + out->end, data, bytes);
    out->end += bytes;
    return bytes;
}

static long spool_control(BIO *bio UNUSED, int command, long number UNUSED, void *pointer UNUSED) {
    return command == BIO_CTRL_FLUSH;
}

/* OpenSSL takes an external key in the form of a session to resume. */
static SSL_SESSION *shared_key(SSL *ssl) {
    const Session *session = BIO_get_data(SSL_get_rbio(ssl));
    const SSL_CIPHER *suite = SSL_CIPHER_find(ssl, SUITE_CODE);
    SSL_SESSION *key = suite ? SSL_SESSION_new() : NULL;
    if (key && SSL_SESSION_set1_master_key(key, session->keying.key, KEY_BYTES) &&
        SSL_SESSION_set_cipher(key, suite) && SSL_SESSION_set_protocol_version(key, TLS1_3_VERSION))
        return key;
    SSL_SESSION_free(key);
    return NULL;
}

static int offer_key(SSL *ssl, const EVP_MD *digest UNUSED, const unsigned char **identity,
                     size_t *length, SSL_SESSION **key) {
    *identity = IDENTITY;
    *length = IDENTITY_BYTES;
    return (*key = shared_key(ssl)) != NULL;
}

static int find_key(SSL *ssl, const unsigned char *identity, size_t length, SSL_SESSION **key) {
    if (length != IDENTITY_BYTES || memcmp(identity, IDENTITY, length)) return 0;
    return (*key = shared_key(ssl)) != NULL;
}

/* This thread's queue of errors is shared with Python's own modules, so nothing is left in it. */
static int fail(void) {
    ERR_clear_error();
    return -1;
}

/* Tells a session that needs more bytes from one that has failed. SSL_get_error would be misled by
 * errors that others have left in the queue. */
static int dry_or_failed(const Session *session) {
    int is_dry = SSL_want_read(session->ssl) && BIO_should_read(SSL_get_rbio(session->ssl));
    return is_dry ? 0 : fail();
}

static void end(Session *session) {
    SSL_free(session->ssl);
    OPENSSL_cleanse(session, sizeof *session);
    free(session);
}

static Session *begin(const Keying *keying, Spool *in, Spool *out) {
    Session *session = malloc(sizeof *session);
    if (!session) return NULL;
    *session = (Session){SSL_new(context), in, out, *keying, .renewed = now()};
    BIO *bio = session->ssl ? BIO_new(spools) : NULL;
    if (!bio) return end(session), fail(), NULL;
    BIO_set_data(bio, session);
    BIO_set_init(bio, 1);
    SSL_set_bio(session->ssl, bio, bio);
    /* No certificate is trusted, so a listener that shows one in place of the key is refused. */
    if (keying->dials) SSL_set_verify(session->ssl, SSL_VERIFY_PEER, NULL);
    (keying->dials ? SSL_set_connect_state : SSL_set_accept_state)(session->ssl);
    return session;
}

static int shake_hands(Session *session) {
    if (SSL_do_handshake(session->ssl) != 1) return dry_or_failed(session);
    return SSL_session_reused(session->ssl) ? 1 : -1;
}

/* Each end renews its own key and asks for no answer, so reading never makes a session write. */
static int seal(Session *session, const void *data, size_t bytes) {
    const Keying *keying = &session->keying;
    double time = now();
    if (session->records >= keying->renewal_records ||
        time - session->renewed >= keying->renewal_seconds) {
        if (!SSL_key_update(session->ssl, SSL_KEY_UPDATE_NOT_REQUESTED)) return fail();
        session->records = 0;
        session->renewed = time;
    }
    session->records += (bytes + RECORD_BYTES - 1) / RECORD_BYTES;
    return SSL_write_ex(session->ssl, data, bytes, &bytes) ? 0 : fail();
}

static ssize_t open_(Session *session, void *data, size_t room) {
    size_t bytes;
    return SSL_read_ex(session->ssl, data, room, &bytes) ? (ssize_t)bytes : dry_or_failed(session);
}

static const Cipher cipher = {begin, shake_hands, seal, open_, end};

static int configure(void) {
    /* An engine that has not stopped in time may be sending while the process runs its exit
     * handlers. This comes too late if Python's own modules have set the same library up. */
    OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, NULL);
    if (!(context = SSL_CTX_new(TLS_method()))) return 0;
    /* Without a key exchange, whoever came by the token later could read recorded traffic. */
#ifdef SSL_OP_ALLOW_NO_DHE_KEX
    SSL_CTX_clear_options(context, SSL_OP_ALLOW_NO_DHE_KEX);
#endif
    SSL_CTX_clear_options(context, SSL_OP_ENABLE_MIDDLEBOX_COMPAT);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_psk_use_session_callback(context, offer_key);
    SSL_CTX_set_psk_find_session_callback(context, find_key);
    spools = BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "spools");
    return spools && BIO_meth_set_read(spools, spool_read) &&
           BIO_meth_set_write(spools, spool_write) && BIO_meth_set_ctrl(spools, spool_control) &&
           SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) &&
           SSL_CTX_set_max_proto_version(context, TLS1_3_VERSION) &&
           SSL_CTX_set_ciphersuites(context, SUITE) && SSL_CTX_set_num_tickets(context, 0);
}

const Cipher *cipher_load(void) { return configure() ? &cipher : (fail(), NULL); }

const char *cipher_version(void) { return OpenSSL_version(OPENSSL_VERSION); }
