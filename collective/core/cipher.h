/* What the core asks of TLS. tls/tls.c answers, from a module of its own, so that the core builds
 * and loads without OpenSSL. Nothing here touches a socket or needs the GIL. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#define CIPHER_CAPSULE "collective._tls.cipher"
#define KEY_BYTES 32
#define RECORD_BYTES ((size_t)16 << 10)

/* The bytes from `start` to `end` wait in a buffer of `size`. */
typedef struct {
    char *data;
    size_t start, end, size;
} Spool;

/* An end renews the key that it sends under after so many records, or seconds. */
typedef struct {
    unsigned char key[KEY_BYTES];
    int dials;
    uint64_t renewal_records;
    double renewal_seconds;
} Keying;

typedef struct Session Session;

/* A session takes its records from one spool, and adds them to another, which must have room. Once
 * a function has returned -1, the session is of no further use, and may have added an alert. */
typedef struct {
    /* Returns NULL if there is no memory. */
    Session *(*begin)(const Keying *keying, Spool *in, Spool *out);
    /* Returns 1 once both ends have shown the key, 0 if `in` has run dry, or -1. */
    int (*shake_hands)(Session *session);
    /* Returns 0 or -1. */
    int (*seal)(Session *session, const void *data, size_t bytes);
    /* Returns how many bytes it has checked and placed, 0 if `in` has run dry, or -1. */
    ssize_t (*open)(Session *session, void *data, size_t room);
    void (*end)(Session *session);
} Cipher;

/* Only the module collective._tls has these. The first is called once, and may return NULL. */
const Cipher *cipher_load(void);
const char *cipher_version(void);
