#pragma once
#include <gst/base/gstpushsrc.h>

GST_DEBUG_CATEGORY_EXTERN(gst_rillet_debug);
#define GST_CAT_DEFAULT gst_rillet_debug

G_DECLARE_FINAL_TYPE(GstRilletSrc, gst_rillet_src, GST, RILLET_SRC, GstPushSrc)
G_DECLARE_FINAL_TYPE(GstRilletFilter, gst_rillet_filter, GST, RILLET_FILTER, GstElement)
