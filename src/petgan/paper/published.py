"""Figures from Vashistha et al., Front. Radiol. 4:1466498 (2024), doi:10.3389/fradi.2024.1466498, CC BY."""

# Table 1, for brains b1 to b4. Its rRMSE is close to the RMS error over the truth's mean, judging by its PSNR.
TABLE_1 = {
    "FBP": {
        "ssim": (0.30, 0.31, 0.29, 0.30),
        "psnr": (16.47, 13.16, 13.89, 13.39),
        "rrmse_mean": (1.15, 1.42, 1.76, 1.44),
    },
    "OSEM": {
        "ssim": (0.58, 0.62, 0.75, 0.69),
        "psnr": (20.70, 17.17, 17.64, 17.31),
        "rrmse_mean": (0.70, 0.89, 1.14, 0.91),
    },
    "Module 1": {
        "ssim": (0.54, 0.51, 0.48, 0.49),
        "psnr": (21.39, 16.72, 16.57, 14.48),
        "rrmse_mean": (0.77, 1.01, 1.38, 1.13),
    },
    "Modular GAN": {
        "ssim": (0.78, 0.77, 0.78, 0.71),
        "psnr": (22.97, 19.65, 19.83, 17.62),
        "rrmse_mean": (0.48, 0.72, 0.85, 0.74),
    },
}  # Every p in this module is one-tailed, against the Modular GAN.
TABLE_1_P = {
    "FBP": {"ssim": 0.0001, "psnr": 0.0022, "rrmse_mean": 0.0004},
    "OSEM": {"ssim": 0.06, "psnr": 0.02, "rrmse_mean": 0.002},
}

# Table 2, for spheres from 10 to 37 mm. The two largest are cold, and have no CNR.
TABLE_2 = {
    "OSEM": {"contrast_percent": (31, 47, 70, 74, 62, 67), "cnr": (43, 71, 74, 104)},
    "Modular GAN": {"contrast_percent": (39, 48, 73, 79, 63, 71), "cnr": (54, 92, 87, 118)},
}
TABLE_2_P = {"OSEM": {"contrast_percent": 0.01, "cnr": 0.003}}

_REGIONS = ("caudate", "cerebellum", "frontal", "lentiform", "parietal", "temporal")
TABLE_3_P = {
    "FBP": dict(zip(_REGIONS, (0.0008, 0.0013, 0.00297, 0.0024, 0.0023, 0.0016), strict=True)),
    "OSEM": dict(zip(_REGIONS, (0.0004, 0.0033, 0.0192, 0.0097, 0.0077, 0.0085), strict=True)),
    "OSEM-PSF": dict(zip(_REGIONS, (0.0116, 0.0606, 0.3762, 0.1505, 0.4551, 0.2653), strict=True)),
}
